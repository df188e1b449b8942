#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "base/numeric.h"

namespace shardfit::text::bpe {

constexpr int32_t kAbsent = -1;

/// A hash table of indices into an array that holds the keys. It takes 8 bytes an entry and never
/// grows.
class IndexTable {
 public:
  explicit IndexTable(size_t entries = 0) : slots_(2 * entries + 1, kAbsent) {}

  /// The index for which `is_key` holds, or `kAbsent`.
  template <typename IsKey>
  int32_t find(uint64_t hash, IsKey is_key) const {
    return slots_[probe(hash, is_key)];
  }
  /// The same, as a place to store an index.
  template <typename IsKey>
  int32_t& slot(uint64_t hash, IsKey is_key) {
    return slots_[probe(hash, is_key)];
  }

  uint64_t bytes() const { return slots_.size() * sizeof(int32_t); }

 private:
  template <typename IsKey>
  size_t probe(uint64_t hash, IsKey is_key) const {
    size_t at = (hash >> 32) * slots_.size() >> 32;
    while (slots_[at] != kAbsent && !is_key(slots_[at])) at = at + 1 == slots_.size() ? 0 : at + 1;
    return at;
  }

  std::vector<int32_t> slots_;
};

/// The model's tokens, in flat tables.
class Vocabulary {
 public:
  explicit Vocabulary(size_t tokens = 0) : ids_(tokens) { places_.reserve(tokens); }

  /// False if the token or the id is taken.
  bool add(std::string_view token, TokenId id) {
    TokenId& slot = ids_.slot(hash(token), [&](TokenId other) { return text(other) == token; });
    if (slot != kAbsent || this->token(id)) return false;
    if (static_cast<size_t>(id) >= places_.size()) places_.resize(id + 1);
    places_[id] = {static_cast<int32_t>(text_.size()), static_cast<int32_t>(token.size())};
    text_ += token;
    slot = id;
    ++size_;
    longest_ = std::max(longest_, token.size());
    return true;
  }
  void shrink_to_fit() {
    text_.shrink_to_fit();
    places_.shrink_to_fit();
  }

  /// The token's id, or `kAbsent`.
  TokenId find(std::string_view token) const {
    if (token.size() > longest_) return kAbsent;
    return ids_.find(hash(token), [&](TokenId id) { return text(id) == token; });
  }
  std::optional<std::string_view> token(TokenId id) const {
    if (id < 0 || id >= id_limit() || places_[id].offset == kAbsent) return std::nullopt;
    return text(id);
  }

  TokenId size() const { return size_; }
  /// Above every id. More than `size` if the ids have gaps.
  TokenId id_limit() const { return static_cast<TokenId>(places_.size()); }
  size_t longest() const { return longest_; }
  uint64_t bytes() const { return text_.size() + places_.size() * sizeof(Place) + ids_.bytes(); }

 private:
  struct Place {
    int32_t offset = kAbsent;
    int32_t size = 0;
  };

  static uint64_t hash(std::string_view token) { return std::hash<std::string_view>()(token); }
  std::string_view text(TokenId id) const {
    return {text_.data() + places_[id].offset, static_cast<size_t>(places_[id].size)};
  }

  std::string text_;
  std::vector<Place> places_;  // By id.
  IndexTable ids_;
  TokenId size_ = 0;
  size_t longest_ = 0;
};

}  // namespace shardfit::text::bpe
