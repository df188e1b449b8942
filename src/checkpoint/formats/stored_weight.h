// Finds the tensors that make up a weight in each checkpoint format, and maps them to a `Matrix`.
#pragma once

#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "checkpoint/checkpoint.h"
#include "checkpoint/formats/quantization_config.h"
#include "quant/matrix.h"

namespace shardfit {

/// How a checkpoint's tensors differ from the planes of a `Matrix`. A plane is one of a weight's
/// arrays, such as its quantized values (codes), its scales or its zero points.
enum class StorageLayout {
  native,          ///< No difference, unless `g_idx` permutes the columns.
  int8_vector,     ///< An I8 vector, which is converted to f32.
  pack_quantized,  ///< compressed-tensors: several rows' zero points are packed into each word.
  /// Like `pack_quantized`, but a 3-bit value never spans two 32-bit words. compressed-tensors
  /// wrote this layout before version 0.18.
  pack_quantized_legacy,
  gptq,     ///< Transposed, and zero points are stored minus one.
  gptq_v2,  ///< Transposed.
  awq,      ///< Transposed, and several rows' codes are packed into each word.
  /// Stored as [inputs, outputs], as in GPT-2's Conv1D. A quantized weight is dequantized to f32.
  transposed,
};

/// One weight as a checkpoint stores it, known from the headers. `WeightReader` reads its values.
/// It may be a view of one expert in a stack or of a range of rows, and views can be nested.
struct StoredWeight {
  /// The name that the unquantized weight would have: "model.layers.0.mlp.up_proj.weight".
  std::string name;
  /// The unquantized shape. All axes but the last are flattened into the rows of `matrix`.
  std::vector<int64_t> shape;
  Matrix matrix;
  StorageLayout layout = StorageLayout::native;
  /// The tensor that each plane is read from. The permutation plane is built from `g_idx`, which
  /// holds each column's group.
  std::map<Plane, TensorInfo> tensors;
  std::optional<TensorInfo> shape_tensor;
  // The number of stored rows before and after this slice. With stacked experts, only the rows of
  // this weight count, because `tensors` covers only this weight.
  int64_t rows_before = 0;
  int64_t rows_after = 0;
  /// The weight to dequantize, if the layout is `transposed` and the checkpoint is quantized.
  std::shared_ptr<const StoredWeight> quantized_source;

  /// Whether each plane of `matrix` equals a stored tensor, byte for byte.
  bool is_directly_readable() const {
    return !matrix.scaling.act_order &&
           (layout == StorageLayout::native ||
            (layout == StorageLayout::pack_quantized && !matrix.scaling.zero_points));
  }
  /// Returns where a plane is in the checkpoint. The weight must be directly readable.
  StoredRange range_of(Plane plane) const;
  /// Whether the weight is stored transposed, so that reading rows takes one read per column.
  bool is_transposed() const { return layout >= StorageLayout::gptq; }
  /// Returns all tensors of the weight: the codes, and metadata such as scales and zero points.
  std::vector<const TensorInfo*> all_tensors() const;

  /// Returns the matrix that this weight is a slice of.
  Matrix full_matrix() const;
  /// Returns a view of some rows, or of some elements of a vector.
  StoredWeight slice(Range rows) const;
  /// Returns another weight of the same stacked tensor, with the same row slice. `index` counts
  /// from this weight.
  StoredWeight in_stack(int64_t index) const;
  /// Returns a view with rows and columns exchanged. This weight must not be a slice.
  StoredWeight transposed() const;
};

/// Wraps a tensor of F32, F16 or BF16, or a vector of I8.
StoredWeight unquantized_weight(const TensorInfo& tensor);

/// Treats `stack` as `count` unquantized weights, each of shape `shape`. Returns the first one.
StoredWeight first_of_stack(TensorInfo stack, int64_t count, std::vector<int64_t> shape);

/// Whether a tensor has the given shape, ignoring axes of size 1.
bool has_squeezed_shape(const TensorInfo& tensor, std::vector<int64_t> shape);

/// Whether the checkpoint has the weight `name`, quantized or not.
bool is_stored(const Checkpoint& checkpoint, const std::string& name);

/// Returns the weight `name` if it is stored quantized. A tensor that is missing, has the wrong
/// shape or contradicts the config is an error that names the tensor. If `shape` is empty, the
/// shape is inferred from the checkpoint.
std::optional<StoredWeight> find_quantized_weight(const Checkpoint& checkpoint,
                                                  const QuantizationConfig& config,
                                                  const std::string& name,
                                                  const ModuleFormat& format,
                                                  const std::vector<int64_t>& shape = {});

/// Describes weights of one shape that are stacked into tensors of [count, fused * rows, columns].
/// `count` is the number of experts, and `fused` is 2 for `gate_up_proj`.
struct ExpertStacking {
  int64_t count = 0;
  int64_t fused = 1;

  int64_t weights() const { return count * fused; }
};

/// Returns each weight of the stack `name`, if the stack is stored quantized. `shape` is the shape
/// of one weight.
std::vector<StoredWeight> find_quantized_stack(const Checkpoint& checkpoint,
                                               const QuantizationConfig& config,
                                               const std::string& name, const ModuleFormat& format,
                                               const std::vector<int64_t>& shape,
                                               ExpertStacking stacking);

/// Returns every quantized weight in a checkpoint of any architecture, sorted by name.
std::vector<StoredWeight> quantized_weights(const Checkpoint& checkpoint,
                                            const QuantizationConfig& config);

/// Whether the name is that of a scale or zero point for activations or for the KV cache.
bool is_activation_scale(std::string_view tensor);

}  // namespace shardfit
