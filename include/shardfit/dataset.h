// A tokenized, streamed data set for `Model::evaluate`.
#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <optional>

#include "shardfit/model_files.h"

namespace shardfit {

struct DatasetOptions {
  /// The maximum number of tokens in a sample. A longer row is truncated. A plain text file is
  /// split into samples of this length. The default is the smallest of 2048, `context` and the
  /// model's maximum length.
  std::optional<int64_t> max_seq_length;
  std::optional<int64_t> max_samples;
  /// The context length that the user chose, if any.
  std::optional<int64_t> context;
};

/// Reads a file in a single pass, and tokenizes it for a model. The file may be JSON Lines, a JSON
/// array, CSV or plain text.
class Dataset {
 public:
  /// Reads the start of the file, so that most errors are reported before a model is loaded.
  Dataset(const std::filesystem::path& path, const ModelFiles& model,
          const DatasetOptions& options = {});
  Dataset(Dataset&& other) noexcept;
  Dataset& operator=(Dataset&& other) noexcept;
  ~Dataset();

  /// Returns the workload to plan for when evaluating on this data set.
  Workload workload() const;

  class State;

 private:
  friend class Model;
  std::unique_ptr<State> state_;
};

}  // namespace shardfit
