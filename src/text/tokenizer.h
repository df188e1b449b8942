// A BPE tokenizer that reads `tokenizer.json`, with streaming encoding and decoding.
#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "text/bpe/stage.h"

namespace shardfit::text {

struct TokenizerConfig;

/// For encoding, whether the post-processor adds tokens such as the BOS. For decoding, whether
/// special tokens appear in the text.
enum class SpecialTokens { with, without };

/// Upper bounds on the resident memory of a tokenizer.
struct TokenizerFootprint {
  uint64_t loading_bytes = 0;  ///< The peak during `load`.
  uint64_t loaded_bytes = 0;   ///< The memory that stays in use after `load`.
};

/// A BPE tokenizer that gives the same ids as Hugging Face's `tokenizers` library. Copies share
/// their tables, and any number of threads may use them at once.
class Tokenizer {
 public:
  /// `config` may add tokens, as it does in transformers.
  static Tokenizer load(const std::filesystem::path& tokenizer_json,
                        const TokenizerConfig* config = nullptr);
  /// Errors refer to the JSON text as `where`.
  static Tokenizer parse(std::string json, std::string_view where,
                         const TokenizerConfig* config = nullptr);

  /// Throws InputError if `text` is not valid UTF-8.
  std::vector<TokenId> encode(std::string_view text, SpecialTokens special) const;
  /// Always returns valid UTF-8. Ids that are not in the vocabulary are skipped.
  std::string decode(std::span<const TokenId> ids, SpecialTokens special) const;

  /// Returns the bytes that a token decodes to when it is in the middle of a text. The bytes may
  /// include an incomplete UTF-8 character.
  std::string bytes_of(TokenId id) const;

  std::optional<TokenId> find(std::string_view token) const;
  /// Returns the lowest id for which both vocabularies have a token, but not the same one.
  std::optional<TokenId> first_difference(const Tokenizer& other) const;
  /// Whether decoding with `SpecialTokens::without` omits this token.
  bool is_special(TokenId id) const;
  /// The ids that the post-processor adds before a text (such as the BOS) and after a text.
  std::span<const TokenId> ids_before() const;
  std::span<const TokenId> ids_after() const;

  /// Computes memory use from the loaded contents. The result is accurate to a few MiB.
  TokenizerFootprint footprint() const;

  struct Pipeline;
  const Pipeline& pipeline() const { return *pipeline_; }

 private:
  std::shared_ptr<const Pipeline> pipeline_;
};

/// Decodes ids incrementally. Every chunk is valid UTF-8, and the concatenated chunks equal the
/// result of `Tokenizer::decode`.
class StreamDecoder {
 public:
  StreamDecoder(Tokenizer tokenizer, SpecialTokens special);

  /// Treats the following ids as the continuation of a text, so that a leading space is kept.
  void continue_text();
  /// Adds `id`, and returns any new text that later ids cannot change.
  std::string push(TokenId id);
  /// Returns the remaining text, and resets the decoder for a new text.
  std::string finish();

 private:
  Tokenizer tokenizer_;
  SpecialTokens special_;
  // `chain_` holds a reference to this string. The string is on the heap so that the reference
  // stays valid when the decoder is moved.
  std::unique_ptr<std::string> text_ = std::make_unique<std::string>();
  bpe::Chain chain_;
};

/// Encodes a long text with bounded memory. The text may be split into pieces at any byte. The
/// concatenated ids equal `encode(whole, SpecialTokens::without)`.
class StreamEncoder {
 public:
  explicit StreamEncoder(Tokenizer tokenizer);

  /// Adds `bytes`, and returns any new ids that later bytes cannot change.
  std::vector<TokenId> push(std::string_view bytes);
  /// Returns the remaining ids, and resets the encoder for a new text.
  std::vector<TokenId> finish();

 private:
  Tokenizer tokenizer_;
  std::string bytes_;  // Holds an incomplete character between calls.
  uint64_t offset_ = 0;
  std::unique_ptr<std::vector<TokenId>> ids_ = std::make_unique<std::vector<TokenId>>();
  bpe::Chain chain_;
};

/// Returns upper bounds on memory from the size of `tokenizer.json` alone, for planning without
/// loading the tokenizer. The bounds assume minified JSON, so they are up to three times too high
/// for an indented file. Prefer `Tokenizer::footprint`.
TokenizerFootprint tokenizer_footprint(uint64_t file_bytes);

}  // namespace shardfit::text
