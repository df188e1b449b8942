#include "runtime/sequences.h"

#include <algorithm>

#include "quant/kv_layout.h"

namespace shardfit {

Sequences::Sequences(int64_t count, int64_t context, std::vector<WindowRing> rings)
    : sequences_(count), rings_(std::move(rings)) {
  const int64_t pages = ceil_div(context, kPageTokens);
  for (Sequence& sequence : sequences_) {
    sequence.tokens.reserve(context);
    sequence.pages.reserve(pages);
  }
  references_.reserve(count * pages);
  freed_.reserve(count * pages);
}

int32_t Sequences::take_page() {
  if (freed_.empty()) {
    freed_.push_back(static_cast<int32_t>(references_.size()));
    references_.push_back(0);
  }
  const int32_t page = freed_.back();
  freed_.pop_back();
  references_[page] = 1;
  return page;
}

void Sequences::append(SequenceId id, TokenId token, bool reusable) {
  Sequence& sequence = sequences_[id];
  if (length(id) % kPageTokens == 0) sequence.pages.push_back(take_page());
  if (reusable && sequence.reusable == length(id)) ++sequence.reusable;
  sequence.tokens.push_back(token);
  sequence.longest = std::max(sequence.longest, length(id));
}

bool Sequences::can_resume(const Sequence& sequence, int64_t length) const {
  return std::ranges::all_of(rings_, [&](const WindowRing& ring) {
    return std::max<int64_t>(length - ring.window + 1, 0) >= sequence.longest - ring.tokens;
  });
}

int64_t Sequences::common_prefix(SequenceId id, std::span<const TokenId> prompt) const {
  const std::span<const TokenId> cached = tokens(id).first(sequences_[id].reusable);
  const int64_t common = std::ranges::mismatch(cached, prompt).in1 - cached.begin();
  return can_resume(sequences_[id], common) ? common : 0;
}

void Sequences::truncate(SequenceId id, int64_t length) {
  Sequence& sequence = sequences_[id];
  length = std::min(length, std::ssize(sequence.tokens));
  if (length == 0 || !can_resume(sequence, length)) length = sequence.longest = 0;
  if (length % kPageTokens != 0 && references_[sequence.pages[length / kPageTokens]] > 1) {
    length -= length % kPageTokens;
  }
  while (std::ssize(sequence.pages) > ceil_div(length, kPageTokens)) {
    if (--references_[sequence.pages.back()] == 0) freed_.push_back(sequence.pages.back());
    sequence.pages.pop_back();
  }
  sequence.tokens.resize(length);
  sequence.reusable = std::min(sequence.reusable, length);
}

void Sequences::share_prefix(SequenceId from, SequenceId to, int64_t length) {
  truncate(to, 0);
  if (!can_share()) return;
  const Sequence& source = sequences_[from];
  Sequence& target = sequences_[to];
  const int64_t pages = std::min(length, source.reusable) / kPageTokens;
  target.pages.assign(source.pages.begin(), source.pages.begin() + pages);
  target.tokens.assign(source.tokens.begin(), source.tokens.begin() + pages * kPageTokens);
  target.reusable = pages * kPageTokens;
  for (const int32_t page : target.pages) ++references_[page];
}

}  // namespace shardfit
