#include "server/memory.h"

#include <algorithm>

#include "base/error.h"
#include "base/limits.h"
#include "shardfit/size.h"

namespace shardfit::server {
namespace {

constexpr uint64_t kDefaultBodyBytes = 2 * kMiB;
constexpr uint64_t kMinUnitBytes = 256 * kKiB;
// A token of Chinese text takes this many bytes as JSON escapes. A body may also have one JSON
// value per this many bytes.
constexpr uint64_t kBodyBytesPerToken = 16;

}  // namespace

MemoryLimits::MemoryLimits(std::optional<uint64_t> max_body_size, int64_t context)
    : body_bytes_(max_body_size.value_or(kDefaultBodyBytes + kBodyBytesPerToken * context)),
      unit_(std::max(body_bytes_, kMinUnitBytes)),
      context_(context) {
  check(max_body_size);
}

void MemoryLimits::check(std::optional<uint64_t> max_body_size) {
  if (max_body_size && (*max_body_size < kKiB || *max_body_size > kGiB))
    fail("--max-body-size is {}, but must be from 1KiB to 1GiB", format_size(*max_body_size));
}

int64_t MemoryLimits::body_values() const {
  return unit_ / kBodyBytesPerToken;
}

uint64_t MemoryLimits::input_bytes(bool is_small_request) const {
  return is_small_request ? 2 * unit_ + kMiB : unit_;
}

uint64_t MemoryLimits::response_bytes() const {
  return limits::kResponseLogprobs * kBytesPerLogprob + 2 * unit_;
}

uint64_t MemoryLimits::peak_bytes(int64_t batch) const {
  // Peak memory per byte of body, as measured. The worst case is one long word, whose BPE merges
  // are all pending at once.
  constexpr uint64_t kParsingFactor = 48;
  constexpr uint64_t kSocketBytes = 1024;
  // A running sequence has its tokens, their text, and up to 21 logprobs for each.
  constexpr uint64_t kRunningBytesPerToken = 256;

  // A stage that is just below its limit still takes one more request.
  const uint64_t bodies = 2 * input_bytes(true) + body_bytes_;
  const uint64_t responses = queued_bytes() + unsent_bytes();
  // The parser frees its memory before the resulting response can grow.
  const uint64_t parsing = std::max(kParsingFactor * unit_, response_bytes());
  const uint64_t running = std::min(kRunningBytesPerToken * context_, response_bytes());
  return kConnections * (kSocketBytes + kBytesPerConnection) + bodies + parsing + responses +
         batch * running;
}

}  // namespace shardfit::server
