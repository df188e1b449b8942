#pragma once

#include <set>
#include <string>
#include <vector>

#include "base/file.h"
#include "comm/transport.h"
#include "model/spec.h"
#include "runtime/call_inputs.h"
#include "shardfit/finetune.h"
#include "text/codec.h"

namespace shardfit::train {

/// A row with at least one target: a token, after the first, that the model is to predict.
class Example {
 public:
  /// Stands between the sequences of a row that has several. Each of them has a target.
  static constexpr TokenId kSeparator = INT32_MIN;

  /// `marked` has each target's id, and the complement of every other token's.
  explicit Example(std::vector<TokenId> marked) : marked_(std::move(marked)) {}

  const std::vector<TokenId>& marked() const { return marked_; }
  std::vector<TokenId> targets() const;
  /// Each of its sequences as an example. They must not attend to each other.
  std::vector<Example> sequences() const;
  /// For an example of one sequence: the tokens before the last target. Those before any target
  /// want logits.
  std::vector<BatchToken> inputs(SequenceId sequence) const;

 private:
  std::vector<TokenId> marked_;
};

/// At which rows are cut off.
int64_t sample_length(const FinetuneOptions& options, const Spec& spec);

/// A data set, tokenized once into a temporary file. Memory holds two numbers for each row.
class Examples {
 public:
  /// Rows without a target are dropped, and long ones cut, with a warning. None left is an
  /// InputError. An update takes `rows_each`, and a run that will never come to the end of the file
  /// does not read it all.
  Examples(const FinetuneOptions& options, int64_t rows_each, const Spec& spec, text::Codec& codec,
           const Reporter& reporter);

  int64_t count() const { return std::ssize(ends_); }
  int64_t dropped() const { return dropped_; }
  int64_t longest() const { return longest_; }
  /// Whether the file was read to its end.
  bool is_whole() const { return is_whole_; }
  /// Of the tokens and targets of the first rows.
  std::string digest(int64_t rows) const;
  /// The special tokens that end the answers and the texts, in rising order.
  std::vector<TokenId> end_tokens() const { return {end_tokens_.begin(), end_tokens_.end()}; }
  uint64_t host_bytes() const { return 3 * sizeof(int64_t) * ends_.size(); }

  /// Of an endless run of passes, each in file order or in one that the seed and its number give.
  Example at(int64_t position);

 private:
  void append(text::Sample sample, std::vector<TokenId>& row);

  File file_;
  std::optional<uint64_t> seed_;
  std::vector<int64_t> ends_;  // In tokens.
  int64_t dropped_ = 0;
  int64_t longest_ = 0;
  bool is_whole_ = false;
  std::set<TokenId> end_tokens_;
  int64_t pass_ = -1;
  std::vector<int64_t> order_;
};

/// Gives every rank the example of rank 0, which alone has `examples`.
Example shared_example(Examples* examples, int64_t position, Transport& ranks);

}  // namespace shardfit::train
