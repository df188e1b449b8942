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

/// `score` takes a row as it stands. `train` also finds its targets, and ends a text with the EOS.
enum class RowUse { score, train };

/// One sequence of a data set.
struct Sample {
  std::vector<TokenId> ids;   ///< An empty row may give none.
  std::string where;          ///< For errors.
  std::vector<bool> answers;  ///< For training, whether each id is a target. Empty if all are.
  std::vector<TokenId> end_tokens;  ///< The special tokens that end its answers.
  bool is_cut = false;
  bool ends_row = true;  ///< Otherwise the next sample is of the same row.
};

/// Where a codec finds what it reads.
struct CodecSources {
  FileFinder model;
  /// May be empty. An adapter's tokenizer, its config and its template each replace the model's.
  FileFinder adapter;
  /// May be empty. It gives the `eos_token_id` of the model's configs.
  std::function<std::vector<TokenId>()> declared_eos;
};

/// A model's tokenizer and chat template together: rows in, ids out. Each loads at its first use,
/// so rows of `input_ids` need neither. For one thread at a time.
class Codec {
 public:
  static constexpr const char* kTokenizerFile = "tokenizer.json";

  Codec(CodecSources sources, Reporter reporter);
  ~Codec();

  bool has_tokenizer();
  bool has_template();
  bool template_mentions(std::string_view word);
  /// An InputError if the model has no `tokenizer.json`.
  const Tokenizer& tokenizer();
  /// The tokenizer's `eos_token`, or else the first that the configs declare.
  std::optional<TokenId> eos_token();
  /// The tokens that end an answer: the declared ones, the tokenizer's `eos_token`, and the special
  /// token with which the template ends the assistant's turn.
  std::vector<TokenId> stop_tokens();

  /// The prompt to generate from. A templated row ends with the assistant's opening, in place of
  /// any completion. Errors name `row.where`.
  std::vector<TokenId> encode(const Row& row);
  /// The one or more sequences of a data set's row, each cut off at `max_length` tokens. Errors
  /// name `row.where`.
  std::vector<Sample> samples(const Row& row, RowUse use, size_t max_length);

  /// The names of all files that a codec may ask for.
  static std::vector<std::string> file_names();

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace shardfit::text
