// Provides the tensors of an unquantized model, after full fine-tuning or a LoRA merge.
#pragma once

#include <functional>
#include <map>
#include <set>
#include <span>

#include "checkpoint/model_source.h"
#include "checkpoint/writer/model_writer.h"
#include "model/graph/graph.h"
#include "shardfit/finetune.h"

namespace shardfit::train {

constexpr const char* kSavedInFloat32 =
    "the model is saved in float32, since 16 bits would round away much of what was learned";

/// Writes a model with the source checkpoint's tensor names and layout. Unless a dtype is set, an
/// unquantized tensor keeps its dtype, and a quantized tensor is dequantized to 16 bits.
class DenseWriter final : public ModelWriter {
 public:
  /// Returns a range of rows of a parameter, or of one expert. Rows are requested in order.
  using Values = std::function<std::span<const float>(ParameterId id, int64_t expert, Range rows)>;

  /// `source` and `model` must outlive this.
  DenseWriter(const ModelSource& source, const Graph& model, uint64_t shard_bytes);

  /// Sets and returns the output dtype. `automatic` becomes `float32` if the source's dtypes would
  /// round away the update. `changed` lists the parameters that may have been updated.
  SaveDtype choose_dtype(SaveDtype asked, std::span<const ParameterId> changed,
                         std::span<const File> shards, const Values& values,
                         const Reporter& reporter);
  void set_dtype(SaveDtype dtype);
  /// Returns the encoding in which a weight is written.
  Encoding encoding_of(const StoredWeight& source) const;

  /// Copies the tokenizer and other side files. Throws if the source has a nonzero bias that the
  /// unquantized architecture lacks.
  void prepare(const fs::path& folder, std::span<const File> shards) const;
  /// Writes the weights and config.json. Throws CheckError if a value overflows its dtype.
  void write(const fs::path& folder, std::span<const File> shards, const Values& values);
  /// Modifies a tensor that is not a parameter of the graph, such as a vision encoder's weight.
  using Transform = std::function<void(int64_t first_row, std::span<float> rows)>;
  void transform_copied_tensor(const std::string& tensor, Transform transform);

 private:
  struct Location {
    const TensorInfo* tensor = nullptr;
    int64_t first = 0;  ///< Element offset of the whole matrix of which the weight is a slice.
    bool is_transposed = false;
  };

  Location location_of(const StoredWeight& source) const;
  void declare(const StoredWeight& source, int64_t experts);
  void declare_remaining_tensors();
  TensorGroups outputs() const override;
  TensorProvider provide_copy(const TensorInfo& tensor, std::span<const File> shards) const;
  void write_rows(const StoredWeight& source, Range rows, std::span<const float> values) const;

  const ModelSource& source_;
  const Graph& model_;
  std::optional<Encoding> config_encoding_;  // The dtype that config.json gives transformers.
  Encoding dequantized_encoding_;
  SaveDtype dtype_ = SaveDtype::automatic;
  std::optional<Encoding> trained_from_;
  std::map<std::string, Transform> transforms_;
  std::map<std::string, TensorInfo> outputs_;
  std::set<std::string> handled_;  // Source tensors that are not simply copied.
  std::vector<StoredWeight> quantized_leftovers_;
  std::vector<const TensorInfo*> copied_;
};

}  // namespace shardfit::train
