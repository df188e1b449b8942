// The implementation of the public `Dataset`. It reads a few samples ahead, to fill in the
// `Workload`.
#pragma once

#include <deque>
#include <memory>
#include <optional>
#include <string>

#include "shardfit/dataset.h"
#include "text/dataset.h"

namespace shardfit {

class Dataset::State {
 public:
  State(const std::filesystem::path& path, std::shared_ptr<ModelFiles::State> model,
        const std::string& adapter, const DatasetOptions& options);

  std::optional<text::Sample> next();
  /// Returns false if `adapter` has its own tokenizer or chat template, and the data set was not
  /// opened with that adapter.
  bool is_compatible_with(ModelFiles::State& model, const std::string& adapter) const;
  void report_truncated_rows() const { reader_->report_truncated_rows(); }
  const Workload& workload() const { return workload_; }

 private:
  std::optional<text::Sample> read();

  std::shared_ptr<ModelFiles::State> model_;  // Owns the encoder that `reader_` uses.
  std::string adapter_;
  std::unique_ptr<text::SampleReader> reader_;
  int64_t samples_left_;
  std::deque<text::Sample> ahead_;
  Workload workload_;
};

}  // namespace shardfit
