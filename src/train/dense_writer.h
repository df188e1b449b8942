#pragma once

#include <functional>
#include <map>
#include <set>
#include <span>

#include "checkpoint/any_model.h"
#include "checkpoint/checkpoint_writer.h"
#include "model/description.h"
#include "shardfit/finetune.h"
#include "train/retention.h"

namespace shardfit::train {

constexpr const char* kSavedInFloat32 =
    "the model is saved in float32, since 16 bits would round away much of what was learned";

/// Writes a model again with other values, under its own names and in its own layout. Until a type
/// is chosen, a plain tensor keeps its own, and a quantized one is expanded to 16 bits.
class DenseWriter {
 public:
  /// Gives some rows of a parameter, or of one expert's, in their order.
  using Values = std::function<std::span<const float>(ParameterId id, int64_t expert, Range rows)>;

  /// Both must outlive it.
  DenseWriter(const AnyModel& files, const Description& model, uint64_t shard_bytes);

  /// Sets the type of the output, and returns it. For `automatic` that is `float32` if the source's
  /// types would round away what changed. `changed` lists the parameters that may have.
  SaveDtype choose_dtype(SaveDtype asked, std::span<const ParameterId> changed,
                         std::span<const File> shards, const Values& values,
                         const Reporter& reporter);
  void set_dtype(SaveDtype dtype);
  /// The type in which a weight is written.
  Encoding encoding_of(const StoredWeight& source) const;

  uint64_t bytes() const;
  /// Copies the files beside the weights, and refuses what a dense model has no place for.
  void prepare(const fs::path& folder, std::span<const File> shards) const;
  /// Writes the weights and the config. A value that its type cannot hold is a CheckError.
  void write(const fs::path& folder, std::span<const File> shards, const Values& values) const;
  /// Gives new values to a tensor that is no parameter, such as one of a vision encoder.
  using Change = std::function<void(int64_t first_row, std::span<float> rows)>;
  void change_copied(const std::string& tensor, Change change);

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
  Retention measure(std::span<const ParameterId> changed, std::span<const File> shards,
                    const Values& values) const;
  void copy_tensor(const TensorInfo& tensor, std::span<const File> shards,
                   const CheckpointWriter& writer) const;
  std::vector<std::vector<TensorInfo>> groups() const;
  void write_weight(const CheckpointWriter& writer, const StoredWeight& source,
                    const std::function<std::span<const float>(Range)>& rows_of) const;

  const AnyModel& files_;
  const Description& model_;
  uint64_t shard_bytes_;
  std::optional<Encoding> loaded_;  // The type that the config has transformers load it in.
  Encoding expanded_;
  SaveDtype dtype_ = SaveDtype::automatic;
  std::optional<Encoding> trained_from_;
  std::map<std::string, Change> changes_;
  std::map<std::string, TensorInfo> outputs_;
  std::set<std::string> accounted_;  // The source's tensors that are not copied.
  std::vector<StoredWeight> quantized_leftovers_;
  std::vector<const TensorInfo*> copied_;
};

}  // namespace shardfit::train
