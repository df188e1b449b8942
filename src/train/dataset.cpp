#include "train/dataset.h"

#include <algorithm>
#include <numeric>
#include <random>

#include "base/error.h"
#include "base/strings.h"
#include "engine/engine.h"
#include "hub/checksum.h"
#include "runtime/spill_file.h"
#include "text/dataset.h"

namespace shardfit::train {
namespace {

bool is_target(TokenId marked) {
  return marked >= 0;
}

// Returns how many rows to read. A run with checkpoints reads all, because it may be resumed with
// more steps. A small file is always validated to its end.
int64_t max_rows(const FinetuneOptions& options, int64_t global_batch_size) {
  constexpr int64_t kMinRowsRead = 1024;
  if (options.shuffle || !options.steps || options.save_every || options.resume) return INT64_MAX;
  return std::max(kMinRowsRead,
                  std::min(*options.steps, INT64_MAX / global_batch_size) * global_batch_size);
}

}  // namespace

std::vector<TokenId> Example::targets() const {
  std::vector<TokenId> ids;
  std::ranges::copy_if(marked_, std::back_inserter(ids), is_target);
  return ids;
}

std::vector<Example> Example::sequences() const {
  std::vector<Example> found;
  for (auto begin = marked_.begin();;) {
    const auto end = std::find(begin, marked_.end(), kSeparator);
    found.emplace_back(std::vector<TokenId>(begin, end));
    if (end == marked_.end()) return found;
    begin = end + 1;
  }
}

std::vector<BatchToken> Example::inputs(SlotId sequence) const {
  const int64_t last =
      marked_.rend() - std::find_if(marked_.rbegin(), marked_.rend(), is_target) - 1;
  std::vector<BatchToken> tokens;
  tokens.reserve(last);
  for (int64_t at = 0; at < last; ++at) {
    tokens.push_back({is_target(marked_[at]) ? marked_[at] : ~marked_[at], sequence, at,
                      std::ssize(marked_), is_target(marked_[at + 1])});
  }
  return tokens;
}

int64_t sample_length(std::optional<int64_t> max_seq_length, const ModelConfig& config,
                      int64_t default_length) {
  return check_in_range("--max-seq-length",
                        max_seq_length.value_or(std::min(default_length, config.context_limit)), 2,
                        config.learned_positions ? config.context_limit : limits::kContext);
}

TrainDataset::TrainDataset(const FinetuneOptions& options, int64_t global_batch_size,
                           const ModelConfig& config, text::PromptEncoder& prompt_encoder,
                           const Reporter& reporter)
    : file_(open_spill_file(0)),
      seed_(options.shuffle ? std::optional(options.seed) : std::nullopt) {
  const int64_t length = sample_length(options.max_seq_length, config);
  const auto reader =
      text::open_dataset(options.dataset, prompt_encoder, length, reporter, text::RowUse::train);
  std::string first_dropped;
  Progress progress{.task = "Reading the data set", .unit = Progress::Unit::tokens};
  std::vector<TokenId> row;
  for (const int64_t row_limit = max_rows(options, global_batch_size); count() < row_limit;) {
    std::optional<text::Sample> sample = reader->next();
    is_whole_ = !sample;
    if (is_whole_) break;
    if (!sample->ids.empty()) check_tokens(sample->ids, config.vocabulary, sample->where);
    append(*sample, row);
    if (!sample->ends_row) continue;
    if (row.empty()) {
      if (dropped_++ == 0) first_dropped = sample->where;
      continue;
    }
    write_at(file_, progress.done * sizeof(TokenId), std::as_bytes(std::span(row)));
    row_ends_.push_back(static_cast<int64_t>(progress.done += row.size()));
    row.clear();
    reporter.progress(progress);
  }
  progress.total = progress.done;
  reporter.progress(progress);
  const std::string reason = fmt::format(
      "a row needs an answer ('completion', or a message with the role 'assistant' and a weight "
      "above 0), or two tokens of text, within the --max-seq-length of {}",
      length);
  if (row_ends_.empty())
    fail("no row of {} has a token to train on: {}", printable(options.dataset.string()), reason);
  if (dropped_ > 0) {
    reporter.warn(fmt::format("{} of {} rows are dropped, starting with {}: {}", dropped_,
                              dropped_ + count(), first_dropped, reason));
  }
  reader->report_truncated_rows();
}

// A sample without a target adds nothing to its row.
void TrainDataset::append(text::Sample sample, std::vector<TokenId>& row) {
  std::vector<TokenId>& ids = sample.ids;
  for (size_t at = 0; at < ids.size(); ++at) {
    if (at == 0 || (!sample.loss_mask.empty() && !sample.loss_mask[at])) ids[at] = ~ids[at];
  }
  if (std::ranges::none_of(ids, is_target)) return;
  if (!row.empty()) row.push_back(Example::kSeparator);
  row.insert(row.end(), ids.begin(), ids.end());
  longest_ = std::max(longest_, std::ssize(ids));
  end_tokens_.insert(sample.end_tokens.begin(), sample.end_tokens.end());
}

std::string TrainDataset::digest(int64_t rows) const {
  const int64_t taken = std::clamp<int64_t>(rows, 1, count());
  hub::Digest lengths(hub::Digest::Kind::sha256);
  lengths.update({reinterpret_cast<const char*>(row_ends_.data()), taken * sizeof(int64_t)});
  return hub::sha256_of(file_, 0, row_ends_[taken - 1] * sizeof(TokenId)) + lengths.hex();
}

std::vector<TokenId> TrainDataset::at(int64_t position) {
  int64_t row = position % count();
  if (seed_ && epoch_ != position / count()) {
    epoch_ = position / count();
    order_.resize(row_ends_.size());
    std::iota(order_.begin(), order_.end(), 0);
    // std::shuffle differs between standard libraries, and a resumed run needs the same order.
    std::seed_seq seeds{*seed_, *seed_ >> 32, static_cast<uint64_t>(epoch_)};
    std::mt19937_64 random(seeds);
    for (size_t i = 1; i < order_.size(); ++i) std::swap(order_[i], order_[random() % (i + 1)]);
  }
  if (seed_) row = order_[row];
  const int64_t first = row == 0 ? 0 : row_ends_[row - 1];
  std::vector<TokenId> marked(row_ends_[row] - first);
  file_.read_at(first * sizeof(TokenId), std::as_writable_bytes(std::span(marked)));
  return marked;
}

}  // namespace shardfit::train
