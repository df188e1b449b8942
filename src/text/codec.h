#pragma once

#include <memory>
#include <span>
#include <string>
#include <vector>

#include "shardfit/reporter.h"
#include "text/chat_template.h"
#include "text/row.h"
#include "text/tokenizer.h"

namespace shardfit::text {

/// `generate` ends a templated row with the assistant's opening, in place of any completion;
/// `score` takes it as it stands, and so does `train`.
enum class RowUse { generate, score, train };

/// A model's tokenizer and chat template together: rows in, ids out. Each loads at its first use,
/// so rows of `input_ids` need neither. For one thread at a time.
class Codec {
 public:
  Codec(FileFinder find_file, Reporter reporter);
  ~Codec();

  bool has_tokenizer();
  bool has_template();
  bool template_mentions(std::string_view word);
  /// An InputError if the model has no `tokenizer.json`.
  const Tokenizer& tokenizer();

  /// Errors name `row.where`.
  std::vector<TokenId> encode(const Row& row, RowUse use);
  /// For each of `ids`, which are the first of those that the row trains on, whether it is part of
  /// an answer. Empty for a row that is all text.
  std::vector<bool> answers(const Row& row, std::span<const TokenId> ids);

  /// The names of all files that a codec may ask for, for `download`.
  static std::vector<std::string> file_names();

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace shardfit::text
