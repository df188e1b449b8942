#include "text/bpe/vocabulary.h"

#include <algorithm>
#include <array>

namespace shardfit::text::bpe {

bool Vocabulary::add(std::string_view token, TokenId id) {
  if (this->token(id)) return false;
  while (id >= id_limit()) spans_.emplace_back();
  spans_[id] = {static_cast<int32_t>(text_.size()), static_cast<int32_t>(token.size())};
  text_ += token;
  ++size_;
  longest_ = std::max(longest_, token.size());
  return true;
}

std::optional<std::string_view> Vocabulary::build_index() {
  text_.shrink_to_fit();
  spans_.shrink_to_fit();
  ids_ = IndexTable(size_);
  std::array<Key, kLookupBatch> keys;
  for (TokenId first = 0; first < id_limit(); first += kLookupBatch) {
    const TokenId end = std::min(first + kLookupBatch, id_limit());
    for (TokenId id = first; id < end; ++id) keys[id - first] = prefetch(token(id).value_or(""));
    for (TokenId id = first; id < end; ++id) {
      const Key& key = keys[id - first];
      const auto is_key = [&](TokenId other) { return text(other) == key.token; };
      if (token(id) && ids_.put(key.hash, is_key, id) != kAbsent) return key.token;
    }
  }
  return std::nullopt;
}

}  // namespace shardfit::text::bpe
