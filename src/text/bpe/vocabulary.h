// The BPE model's vocabulary, which maps tokens to ids and back.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "base/numeric.h"
#include "text/bpe/index_table.h"

namespace shardfit::text::bpe {

/// Stores all tokens in one string, with flat tables for lookup.
class Vocabulary {
 public:
  /// Returns false if the id is already in use.
  bool add(std::string_view token, TokenId id) {
    if (this->token(id)) return false;
    while (id >= id_limit()) spans_.emplace_back();
    spans_[id] = {static_cast<int32_t>(text_.size()), static_cast<int32_t>(token.size())};
    text_ += token;
    ++size_;
    longest_ = std::max(longest_, token.size());
    return true;
  }

  /// Must be called after the last `add` and before the first `find`. Returns a duplicate token, if
  /// there is one.
  std::optional<std::string_view> build_index() {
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

  /// A hashed token whose slot is being prefetched.
  struct Key {
    std::string_view token;
    uint64_t hash;
  };
  Key prefetch(std::string_view token) const {
    const Key key{token, std::hash<std::string_view>()(token)};
    ids_.prefetch(key.hash);
    return key;
  }

  /// Returns the token's id, or `kAbsent`.
  TokenId find(const Key& key) const {
    return ids_.find(key.hash, [&](TokenId id) { return text(id) == key.token; });
  }
  TokenId find(std::string_view token) const {
    return token.size() > longest_ ? kAbsent : find(prefetch(token));
  }
  std::optional<std::string_view> token(TokenId id) const {
    if (id < 0 || id >= id_limit() || spans_[id].offset == kAbsent) return std::nullopt;
    return text(id);
  }

  TokenId size() const { return size_; }
  /// Returns the largest id plus one. This exceeds `size()` if the ids have gaps.
  TokenId id_limit() const { return static_cast<TokenId>(spans_.size()); }
  size_t longest() const { return longest_; }
  uint64_t bytes() const { return text_.size() + spans_.size() * sizeof(TextSpan) + ids_.bytes(); }

 private:
  struct TextSpan {
    int32_t offset = kAbsent;
    int32_t size = 0;
  };

  std::string_view text(TokenId id) const {
    return {text_.data() + spans_[id].offset, static_cast<size_t>(spans_[id].size)};
  }

  std::string text_;
  std::vector<TextSpan> spans_;  // Indexed by id.
  IndexTable ids_;
  TokenId size_ = 0;
  size_t longest_ = 0;
};

}  // namespace shardfit::text::bpe
