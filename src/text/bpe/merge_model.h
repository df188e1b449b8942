#pragma once

#include <array>
#include <atomic>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "text/bpe/stage.h"
#include "text/bpe/vocabulary.h"

namespace shardfit::text::bpe {

/// Byte-pair encoding proper: words in, ids out.
class MergeModel {
 public:
  struct Options {
    std::optional<std::string> unknown_token;
    bool fuse_unknown = false;
    bool byte_fallback = false;
    bool ignore_merges = false;  ///< For a word that is a token.
  };

  MergeModel() = default;
  /// With room for so many merges.
  MergeModel(Vocabulary vocabulary, Options options, size_t merges);
  using Pair = std::array<std::string_view, 2>;
  /// Up to `kLookupBatch` merges, in order of rank. Returns the first of them, if any, whose tokens
  /// or result the vocabulary lacks.
  const Pair* add_merges(std::span<const Pair> pairs);

  const Vocabulary& vocabulary() const { return vocabulary_; }
  uint64_t bytes() const;

  /// The last stage of an encoder, which appends to `ids`.
  std::unique_ptr<Stage> collect_ids(std::vector<TokenId>& ids) const;

 private:
  class Encoder;
  struct Merge {
    TokenId left;
    TokenId right;
    TokenId result;

    bool joins(TokenId first, TokenId second) const { return left == first && right == second; }
  };

  TokenId id_of_joined(const Pair& pair) const;
  int32_t rank_of(TokenId left, TokenId right) const;
  TokenId id_of_character(std::string_view character) const;
  bool has_bytes_of(std::string_view character) const;

  Vocabulary vocabulary_;
  Options options_;
  std::vector<Merge> merges_;  // By rank.
  IndexTable ranks_;
  // Covers the alphabet of byte-level vocabularies.
  std::array<TokenId, 0x180> low_character_ids_{};
  std::array<TokenId, 256> byte_ids_{};
  // A Bloom filter of the pairs of characters that meet where some merge joins its two tokens. No
  // token ever spans any other pair, so text can be cut there and its chunks encoded apart.
  std::vector<bool> seams_;
  // The word cache, by id: this token's text was seen to merge into just this token. That is true
  // of most words in real text, and takes neither a lock nor eviction.
  mutable std::vector<std::atomic<bool>> merges_to_itself_;
};

}  // namespace shardfit::text::bpe
