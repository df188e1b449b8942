#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "base/numeric.h"

namespace shardfit::text {

struct TokenizerConfig;

/// Encoding: whether the post-processor adds its tokens. Decoding: whether special tokens show.
enum class SpecialTokens { with, without };

/// Upper bounds on the resident memory of a tokenizer.
struct TokenizerFootprint {
  uint64_t loading_bytes = 0;  ///< The peak during `load`.
  uint64_t loaded_bytes = 0;   ///< What stays afterwards.
};

/// A BPE `tokenizer.json`, id for id as the `tokenizers` library reads it. Copies share their
/// tables, and any number of threads may use them.
class Tokenizer {
 public:
  /// `config` may add tokens, as it does in transformers.
  static Tokenizer load(const std::filesystem::path& tokenizer_json,
                        const TokenizerConfig* config = nullptr);
  /// `where` names the text in errors.
  static Tokenizer parse(std::string json, std::string_view where,
                         const TokenizerConfig* config = nullptr);

  /// Text that is not UTF-8 is an InputError.
  std::vector<TokenId> encode(std::string_view text, SpecialTokens special) const;
  /// Always valid UTF-8. An id that the tokenizer lacks decodes to nothing.
  std::string decode(std::span<const TokenId> ids, SpecialTokens special) const;

  /// What one token stands for in the middle of a text, which may be part of a character.
  std::string bytes_of(TokenId id) const;

  std::optional<TokenId> find(std::string_view token) const;
  /// Whether decoding without special tokens hides it.
  bool is_special(TokenId id) const;
  /// The ids that the post-processor puts before a text, such as the BOS, and after it.
  std::span<const TokenId> ids_before() const;
  std::span<const TokenId> ids_after() const;

  /// Counted from what the file held, so within a few MiB of the truth.
  TokenizerFootprint footprint() const;

  struct Pipeline;
  const Pipeline& pipeline() const { return *pipeline_; }

 private:
  std::shared_ptr<const Pipeline> pipeline_;
};

/// Decodes ids as they come. Every chunk is valid UTF-8, and the chunks joined equal `decode`.
class StreamDecoder {
 public:
  StreamDecoder(const Tokenizer& tokenizer, SpecialTokens special);
  StreamDecoder(StreamDecoder&& other) noexcept;
  StreamDecoder& operator=(StreamDecoder&& other) noexcept;
  ~StreamDecoder();

  /// Makes it decode what follows as the rest of a text, so that a leading space stays.
  void continue_text();
  /// The text that `id` settles, which may be none.
  std::string push(TokenId id);
  /// The rest. A new text may follow.
  std::string finish();

 private:
  struct State;
  std::unique_ptr<State> state_;
};

/// Encodes one long text that arrives in pieces cut at any byte, in bounded memory. The ids joined
/// equal `encode(whole, SpecialTokens::without)`.
class StreamEncoder {
 public:
  explicit StreamEncoder(const Tokenizer& tokenizer);
  StreamEncoder(StreamEncoder&& other) noexcept;
  StreamEncoder& operator=(StreamEncoder&& other) noexcept;
  ~StreamEncoder();

  /// The ids that `bytes` settles, which may be none.
  std::vector<TokenId> push(std::string_view bytes);
  /// The rest. A new text may follow.
  std::vector<TokenId> finish();

 private:
  struct State;
  std::unique_ptr<State> state_;
};

/// From the file's size alone, for plans that do not read it. These hold for the densest file, and
/// indenting makes a file up to three times as large: prefer `Tokenizer::footprint`.
TokenizerFootprint tokenizer_footprint(uint64_t file_bytes);

}  // namespace shardfit::text
