#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <optional>

#include "shardfit/model_files.h"

namespace shardfit {

struct DatasetOptions {
  /// Longer rows are cut off, and plain text is cut into windows of this length. By default it is
  /// 2048, or the context or the model's limit if that is less.
  std::optional<int64_t> max_seq_length;
  std::optional<int64_t> max_samples;
  /// The context that the user chose, if any.
  std::optional<int64_t> context;
};

/// One pass over JSON Lines, a JSON array, CSV or plain text, tokenized for a model and streamed.
class Dataset {
 public:
  /// Reads the start of the file, so that most mistakes show before a model is loaded.
  Dataset(const std::filesystem::path& path, const ModelFiles& model,
          const DatasetOptions& options = {});
  Dataset(Dataset&& other) noexcept;
  Dataset& operator=(Dataset&& other) noexcept;
  ~Dataset();

  /// What evaluating on it needs.
  Workload workload() const;

  class State;

 private:
  friend class Model;
  std::unique_ptr<State> state_;
};

}  // namespace shardfit
