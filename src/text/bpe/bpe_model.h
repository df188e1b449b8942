// The byte-pair encoding (BPE) model, which merges the characters of each word into token ids.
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

/// A vocabulary and its ranked merges. This is `models.BPE` in `tokenizers`.
class BpeModel {
 public:
  struct Options {
    std::optional<std::string> unk_token;
    bool fuse_unk = false;
    bool byte_fallback = false;
    bool ignore_merges = false;  ///< Skips merging for a word that is in the vocabulary.
  };

  BpeModel() = default;
  /// `merges` is the capacity to reserve.
  BpeModel(Vocabulary vocabulary, Options options, size_t merges);
  using Pair = std::array<std::string_view, 2>;
  /// Adds up to `kLookupBatch` merges in rank order. Returns the first pair whose tokens or result
  /// are not in the vocabulary, or null on success.
  const Pair* add_merges(std::span<const Pair> pairs);

  const Vocabulary& vocabulary() const { return vocabulary_; }
  uint64_t bytes() const;

  /// Returns the last stage of an encoder. That stage appends token ids to `ids`.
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
  std::vector<Merge> merges_;  // Indexed by rank.
  IndexTable ranks_;
  // Token ids of the low code points, which cover the byte-level alphabet.
  std::array<TokenId, 0x180> low_character_ids_{};
  std::array<TokenId, 256> byte_ids_{};
  // A Bloom filter with one character pair per merge: the last character of the left token and the
  // first character of the right token. No merge crosses a pair that is not in the filter. Text can
  // therefore be split at such a pair, and the chunks encoded independently.
  std::vector<bool> mergeable_boundaries_;
  // The word cache: one flag per token id. A flag is set once BPE has encoded the token's text as
  // that single token, so the same word skips merging next time. Most words of real text are single
  // tokens. The cache needs no lock or eviction.
  mutable std::vector<std::atomic<bool>> merges_to_itself_;
};

}  // namespace shardfit::text::bpe
