#include "text/jinja/sandbox.h"

#include <algorithm>

#include "base/error.h"

namespace shardfit::text::jinja {

void Sandbox::fail_on_steps() {
  fail(
      "rendering exceeds the limit of {}M steps; shorten the conversation or simplify the template",
      limits::kTemplateSteps / 1'000'000);
}

void Sandbox::fail_on_depth() {
  fail("values, expressions and calls are nested deeper than the limit of {} levels", kMaxDepth);
}

void* Sandbox::do_allocate(size_t bytes, size_t alignment) {
  charge_bytes(bytes);
  return arena_.allocate(std::max<size_t>(bytes, 1), alignment);
}

std::string_view Sandbox::store(std::string_view text) {
  check_text_size(text.size());
  auto* copy = static_cast<char*>(allocate(text.size(), 1));
  std::copy(text.begin(), text.end(), copy);
  return {copy, text.size()};
}

std::span<const std::byte> Sandbox::concatenate(std::span<const std::byte> head,
                                                std::span<const std::byte> tail) {
  constexpr size_t kMinGrowableBytes = 256;
  if (head.empty() || tail.empty()) return head.empty() ? tail : head;
  const size_t size = head.size() + tail.size();
  const std::byte* start = head.data();
  std::span<std::byte> spare;
  if (const auto found = spare_capacity_.find(start + head.size());
      found != spare_capacity_.end() && found->second.size() >= tail.size()) {
    spare = found->second;
    spare_capacity_.erase(found);
  } else {
    const size_t capacity = size < kMinGrowableBytes ? size : size + size / 4;
    auto* block = static_cast<std::byte*>(allocate(capacity, alignof(uint64_t)));
    start = block;
    spare = {std::copy(head.begin(), head.end(), block), capacity - head.size()};
  }
  std::copy(tail.begin(), tail.end(), spare.begin());
  spare = spare.subspan(tail.size());
  if (!spare.empty()) spare_capacity_.emplace(spare.data(), spare);
  return {start, size};
}

void check_text_size(uint64_t bytes) {
  if (bytes > limits::kTemplateOutputBytes) {
    fail("a text exceeds the output limit of {} MiB; shorten the conversation",
         limits::kTemplateOutputBytes / kMiB);
  }
}

Writer& Writer::operator<<(std::string_view piece) {
  constexpr size_t kOverhead = 8;
  check_text_size(text_.size() + piece.size());
  sandbox_.charge_bytes(piece.size() + kOverhead);
  text_ += piece;
  return *this;
}

}  // namespace shardfit::text::jinja
