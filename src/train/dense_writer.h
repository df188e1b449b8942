#pragma once

#include <functional>
#include <map>
#include <set>
#include <span>

#include "checkpoint/any_model.h"
#include "checkpoint/checkpoint_writer.h"
#include "checkpoint/output_folder.h"
#include "model/description.h"

namespace shardfit::train {

/// Writes a model again with other values, under its own names and in its own layout. A plain
/// tensor keeps its type, and a quantized one is expanded to 16 bits.
class DenseWriter {
 public:
  /// Gives some rows of a parameter, or of one expert's, in their order.
  using Values = std::function<std::span<const float>(ParameterId id, int64_t expert, Range rows)>;

  /// Both must outlive it.
  DenseWriter(const AnyModel& files, const Description& model, uint64_t shard_bytes);

  uint64_t bytes() const;
  /// Writes the config and the files beside it, and refuses what a dense model has no place for.
  void prepare(const OutputFolder& folder, std::span<const File> shards) const;
  /// A value that its type cannot hold is a CheckError.
  void write(const OutputFolder& folder, std::span<const File> shards, const Values& values) const;

 private:
  /// Where a stored weight lies in the output.
  struct Place {
    const TensorInfo* tensor = nullptr;
    int64_t first = 0;  ///< The element at which the whole matrix that it is a slice of starts.
    bool is_transposed = false;
  };

  Place place_of(const StoredWeight& source) const;
  void declare(const StoredWeight& source, int64_t experts);
  void declare_the_rest();
  std::vector<std::vector<TensorInfo>> groups() const;
  void write_weight(const CheckpointWriter& writer, const StoredWeight& source,
                    const std::function<std::span<const float>(Range)>& rows_of) const;

  const AnyModel& files_;
  const Description& model_;
  uint64_t shard_bytes_;
  Encoding expanded_;
  std::map<std::string, TensorInfo> outputs_;
  std::set<std::string> accounted_;  // The source's tensors that are not copied.
  std::vector<StoredWeight> quantized_leftovers_;
  std::vector<const TensorInfo*> copied_;
};

}  // namespace shardfit::train
