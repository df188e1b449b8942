// Turns text, prompts and conversations into token ids, for generation, evaluation and training.
#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "shardfit/reporter.h"
#include "text/chat_template.h"
#include "text/row.h"
#include "text/tokenizer.h"

namespace shardfit::text {

/// `score` tokenizes a row as it is. `train` also computes the loss mask, and appends the EOS token
/// to plain text.
enum class RowUse { score, train };

/// One tokenized sequence of a data set.
struct Sample {
  std::vector<TokenId> ids;  ///< May be empty if the row is empty.
  std::string where;         ///< The row's location, for error messages.
  /// Whether each token is a training target. Empty if all tokens are targets.
  std::vector<bool> loss_mask;
  std::vector<TokenId> end_tokens;  ///< The special tokens that end the assistant's turns.
  bool is_truncated = false;
  bool ends_row = true;  ///< False if the next sample comes from the same row.
};

struct PromptEncoderSources {
  FileFinder model;
  /// Optional. The adapter's tokenizer, tokenizer config and chat template each override the
  /// model's.
  FileFinder adapter;
  /// Optional. Returns the `eos_token_id` values of the model's configs.
  std::function<std::vector<TokenId>()> declared_eos;
};

/// Combines a model's tokenizer and chat template to turn rows into token ids. Both are loaded on
/// first use, so rows of `input_ids` need neither. Not thread-safe.
class PromptEncoder {
 public:
  static constexpr const char* kTokenizerFile = "tokenizer.json";

  PromptEncoder(PromptEncoderSources sources, Reporter reporter);

  bool has_tokenizer();
  bool has_template();
  bool template_mentions(std::string_view word) {
    return has_template() && template_->mentions(word);
  }
  /// Throws InputError if the model has no `tokenizer.json`.
  const Tokenizer& tokenizer();
  /// Returns the tokens that stop generation: the declared EOS tokens, the tokenizer's `eos_token`,
  /// and the special token with which the template ends the assistant's turn.
  std::vector<TokenId> stop_tokens();

  /// Returns the prompt for generation. A templated row ends with the generation prompt, and any
  /// completion is left out. Errors name `row.where`.
  std::vector<TokenId> encode(const Row& row);
  /// Returns the one or more sequences of a data set row, each truncated to `max_length` tokens.
  /// Errors name `row.where`.
  std::vector<Sample> samples(const Row& row, RowUse use, size_t max_length);

  /// Returns the name of every file that a PromptEncoder may request.
  static std::vector<std::string> file_names();

 private:
  const TokenizerConfig& config();
  const std::vector<TokenId>& eos_ids();
  const ChatTemplate* template_for(const Row& row);
  std::vector<Sample> text_samples(const Row& row, RowUse use, size_t max_length);

  PromptEncoderSources sources_;
  Reporter reporter_;
  std::optional<TokenizerConfig> config_;
  std::unique_ptr<Tokenizer> tokenizer_;
  std::unique_ptr<ChatTemplate> template_;
  std::optional<std::vector<TokenId>> eos_ids_;
  bool adapter_has_config_ = false;
  bool searched_tokenizer_ = false;
  bool searched_template_ = false;
};

}  // namespace shardfit::text
