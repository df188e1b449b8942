#pragma once

#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "checkpoint/checkpoint.h"
#include "checkpoint/quantization_config.h"
#include "encoding/matrix.h"

namespace shardfit {

/// How a checkpoint's tensors differ from the planes of a `Matrix`.
enum class Layout {
  planes,        ///< In nothing, unless the columns are reordered.
  widened,       ///< An I8 vector, which becomes floats.
  packed,        ///< compressed-tensors packs zero points along the rows.
  whole_fields,  ///< So did its releases before 0.18, whose 3-bit fields never straddle a word.
  gptq,          ///< Transposed; zero points are stored less one.
  gptq_v2,       ///< Transposed.
  awq,           ///< Transposed, and packed along the rows.
  transposed,  ///< Inputs by outputs, as in GPT-2's Conv1D. If it is quantized, it becomes floats.
};

/// One weight as a checkpoint stores it, known from the headers. `WeightReader` reads it.
/// It may be a view, of one weight of a stack or of some rows, and views of views are views.
struct StoredWeight {
  std::string name;  ///< As if it were not quantized: "model.layers.0.mlp.up_proj.weight".
  std::vector<int64_t> shape;  ///< Likewise. All but the last axis are the rows of `matrix`.
  Matrix matrix;
  Layout layout = Layout::planes;
  /// What each plane is read from. The tensor of `Plane::order` holds each column's group.
  std::map<Plane, TensorInfo> tensors;
  std::optional<TensorInfo> shape_tensor;
  // The rows of `tensors` that a slice leaves out. In a stack, those are narrowed to one weight.
  int64_t rows_before = 0;
  int64_t rows_after = 0;
  std::shared_ptr<const StoredWeight> coded;  ///< What a quantized `Layout::transposed` decodes.

  /// Whether each plane of `matrix` is a tensor, byte for byte.
  bool is_direct() const {
    return !matrix.scaling.reordered &&
           (layout == Layout::planes || (layout == Layout::packed && !matrix.scaling.zero_points));
  }
  /// Where a plane of a direct weight lies.
  StoredRange range_of(Plane plane) const;
  /// Whether a few rows take a read for each column.
  bool is_transposed() const;
  /// The tensors that hold it: its codes, and the scales and such that are no parameters.
  std::vector<const TensorInfo*> all_tensors() const;

  /// The matrix that this is a slice of.
  Matrix whole() const;
  /// Some rows, or some values of a vector.
  StoredWeight slice(Range rows) const;
  /// The same view, `index` weights further on in its stack.
  StoredWeight in_stack(int64_t index) const;
  /// With rows and columns exchanged. It must not be a slice.
  StoredWeight transposed() const;
};

/// A tensor of F32, F16 or BF16, or a vector of I8.
StoredWeight plain_weight(const TensorInfo& tensor);

/// The first of `count` such weights, each of that shape, which fill a tensor.
StoredWeight first_of_stack(TensorInfo stack, int64_t count, std::vector<int64_t> shape);

/// Whether a tensor has that shape, apart from axes of size 1.
bool holds(const TensorInfo& tensor, std::vector<int64_t> shape);

/// Whether a checkpoint has the weight `name`, quantized or not.
bool is_stored(const Checkpoint& checkpoint, const std::string& name);

/// The weight `name` if it is stored quantized. Tensors that are missing, misshapen or at odds with
/// the config are errors that name them. Without `shape` it is taken from the files.
std::optional<StoredWeight> find_quantized_weight(const Checkpoint& checkpoint,
                                                  const QuantizationConfig& config,
                                                  const std::string& name,
                                                  const ModuleFormat& format,
                                                  const std::vector<int64_t>& shape = {});

/// Weights of one shape that share their tensors, which are then [count, joined * rows, columns].
struct Stacking {
  int64_t count = 0;
  int64_t joined = 1;

  int64_t weights() const { return count * joined; }
};

/// Each weight of the stack `name`, if it is stored quantized. `shape` is that of one.
std::vector<StoredWeight> find_quantized_stack(const Checkpoint& checkpoint,
                                               const QuantizationConfig& config,
                                               const std::string& name, const ModuleFormat& format,
                                               const std::vector<int64_t>& shape,
                                               Stacking stacking);

/// Every quantized weight of any architecture, in the order of their names.
std::vector<StoredWeight> quantized_weights(const Checkpoint& checkpoint,
                                            const QuantizationConfig& config);

/// Whether a tensor is a scale or zero point of activations or of the cache, by its name.
bool is_activation_scale(std::string_view tensor);

}  // namespace shardfit
