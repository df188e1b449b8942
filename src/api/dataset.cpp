#include <algorithm>

#include "api/dataset_state.h"
#include "api/files_state.h"
#include "base/error.h"
#include "base/limits.h"
#include "engine/scoring.h"

namespace shardfit {
namespace {

constexpr int64_t kDefaultSeqLength = 2048;
constexpr size_t kSamplesAhead = 64;
// Host memory for the samples read ahead, the reader's buffers and the tokenizer's scratch.
constexpr uint64_t kReaderBytes = 3 * kMiB;

}  // namespace

Dataset::State::State(const fs::path& path, std::shared_ptr<ModelFiles::State> model,
                      const std::string& adapter, const DatasetOptions& options)
    : model_(std::move(model)),
      adapter_(adapter),
      samples_left_(
          check_in_range("--max-samples", options.max_samples.value_or(INT64_MAX), 1, INT64_MAX)) {
  const ModelConfig& model_config = model_->model_config();
  const int64_t default_length =
      std::min(kDefaultSeqLength, options.context.value_or(model_config.context_limit));
  const int64_t length = check_in_range(
      "--max-seq-length", options.max_seq_length.value_or(default_length), 2, limits::kContext);
  reader_ = text::open_dataset(path, model_->encoder(adapter_), length, model_->reporter());

  // If the data set ends within the read-ahead, the context need only fit its longest sample.
  int64_t longest = 1;
  bool ended = false;
  while (!ended && longest < length && ahead_.size() < kSamplesAhead) {
    std::optional<text::Sample> sample = read();
    ended = !sample;
    if (ended || sample->ids.empty()) continue;
    check_scoring_input(sample->ids, model_config.vocabulary, options.context.value_or(length),
                        sample->where);
    longest = std::max(longest, std::ssize(sample->ids));
    ahead_.push_back(std::move(*sample));
  }
  const int64_t context = ended ? longest : length;
  workload_ = {
      .context = context, .least_context = context, .scoring = true, .input_bytes = kReaderBytes};
}

bool Dataset::State::is_compatible_with(ModelFiles::State& model,
                                        const std::string& adapter) const {
  return adapter == adapter_ || &model.encoder(adapter) == &model.encoder();
}

std::optional<text::Sample> Dataset::State::read() {
  if (samples_left_ == 0) return std::nullopt;
  std::optional<text::Sample> sample = reader_->next();
  samples_left_ = sample ? samples_left_ - (sample->ends_row ? 1 : 0) : 0;
  return sample;
}

std::optional<text::Sample> Dataset::State::next() {
  if (ahead_.empty()) return read();
  text::Sample sample = std::move(ahead_.front());
  ahead_.pop_front();
  return sample;
}

Dataset::Dataset(const fs::path& path, const ModelFiles& model, const DatasetOptions& options)
    : state_(std::make_unique<State>(path, model.state_, model.adapter_, options)) {}
Dataset::Dataset(Dataset&& other) noexcept = default;
Dataset& Dataset::operator=(Dataset&& other) noexcept = default;
Dataset::~Dataset() = default;

Workload Dataset::workload() const {
  Workload scoring = state_->workload();
  scoring.new_tokens = 0;
  return scoring;
}

}  // namespace shardfit
