// Tokenizes a fine-tuning data set, and serves its rows as training examples.
#pragma once

#include <set>
#include <string>
#include <vector>

#include "base/file.h"
#include "model/families/model_config.h"
#include "runtime/forward_batch.h"
#include "shardfit/finetune.h"
#include "text/prompt_encoder.h"

namespace shardfit::train {

/// A tokenized row with at least one target. A target is a token that the loss is computed on. The
/// first token is never a target.
class Example {
 public:
  /// Separates the sequences of a row that has several. Every sequence has a target.
  static constexpr TokenId kSeparator = INT32_MIN;

  /// `marked` holds the id of each target token, and `~id` for every other token.
  explicit Example(std::vector<TokenId> marked) : marked_(std::move(marked)) {}

  std::vector<TokenId> targets() const;
  /// Returns each sequence as an example of its own. The sequences must not attend to each other.
  std::vector<Example> sequences() const;
  /// Returns the model's input: all tokens before the last target. Logits are requested only where
  /// the next token is a target. The example must have one sequence.
  std::vector<BatchToken> inputs(SlotId sequence) const;

 private:
  std::vector<TokenId> marked_;
};

/// Returns the length in tokens at which rows are truncated.
int64_t sample_length(std::optional<int64_t> max_seq_length, const ModelConfig& config,
                      int64_t default_length = 2048);

/// A data set, tokenized once into a temporary file. Only two integers per row stay in memory.
class TrainDataset {
 public:
  /// Drops rows without a target and truncates long rows, with a warning. Throws InputError if no
  /// row is left. Reading may stop early, once there are enough rows for all steps at
  /// `global_batch_size` rows per step.
  TrainDataset(const FinetuneOptions& options, int64_t global_batch_size, const ModelConfig& config,
               text::PromptEncoder& prompt_encoder, const Reporter& reporter);

  int64_t count() const { return std::ssize(row_ends_); }
  int64_t dropped() const { return dropped_; }
  int64_t longest() const { return longest_; }
  /// Whether the file was read to its end.
  bool is_whole() const { return is_whole_; }
  /// Returns a digest of the tokens and targets of the first `rows` rows.
  std::string digest(int64_t rows) const;
  /// Returns the special tokens that end the answers and texts, in ascending order.
  std::vector<TokenId> end_tokens() const { return {end_tokens_.begin(), end_tokens_.end()}; }
  uint64_t host_bytes() const { return 3 * sizeof(int64_t) * row_ends_.size(); }

  /// Returns the example at `position`, in the form that `Example` takes. Positions continue across
  /// epochs. An epoch is in file order, or is shuffled by the seed and the epoch number.
  std::vector<TokenId> at(int64_t position);

 private:
  void append(text::Sample sample, std::vector<TokenId>& row);

  File file_;
  std::optional<uint64_t> seed_;
  std::vector<int64_t> row_ends_;  // End offset of each row, in tokens.
  int64_t dropped_ = 0;
  int64_t longest_ = 0;
  bool is_whole_ = false;
  std::set<TokenId> end_tokens_;
  int64_t epoch_ = -1;
  std::vector<int64_t> order_;
};

}  // namespace shardfit::train
