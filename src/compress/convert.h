// Quantizes or copies one source tensor, and writes the tensors that the output format stores for
// it.
#pragma once

#include <map>
#include <span>
#include <vector>

#include "checkpoint/writer/checkpoint_writer.h"
#include "compress/pieces.h"
#include "compress/selection.h"
#include "quant/quantize.h"

namespace shardfit {

/// Converts one tensor, one row block at a time.
class Converter {
 public:
  /// With `f32_scales`, 16-bit scales are stored as F32, because transformers dequantizes in the
  /// dtype of the scales.
  Converter(const Conversion& conversion, CompressedFormat format, bool wide_scales);

  std::vector<TensorInfo> outputs() const;
  const Cut& cut() const { return cut_; }
  /// Returns the size of the `scratch` buffer that the functions below take.
  uint64_t scratch_bytes() const;
  /// Returns `scratch_bytes` plus all the memory that those functions allocate.
  uint64_t working_bytes() const;

  float largest(std::span<const File> shards, Range rows, std::byte* scratch) const;
  /// Quantizes or copies one row block and writes it. Any number of threads may convert blocks at
  /// once. `tensor_absmax` is passed to `quantize`, which needs it for a global scale.
  QuantError convert(std::span<const File> shards, Range rows, float largest, std::byte* scratch,
                     const CheckpointWriter& writer) const;
  /// Writes the planes of rows that were quantized elsewhere, such as by GPTQ.
  void write(Range rows, const std::byte* packed, const CheckpointWriter& writer) const;
  /// Writes the scale for `LayerRecipe::static_input_scale`, given the largest input magnitude.
  void write_input_scale(float largest, const CheckpointWriter& writer) const;

 private:
  void declare(CompressedFormat format);
  /// Reads source rows into the start of `scratch`.
  FloatRows read(std::span<const File> shards, Range rows, std::byte* scratch) const;
  uint64_t plain_piece_bytes() const;

  const Conversion& conversion_;
  /// A copied tensor is treated as one column. Its elements are floats if they must be checked for
  /// NaN, and bytes otherwise.
  Matrix plain_;
  Matrix quantized_;
  bool widens_scales_ = false;
  Cut cut_;
  std::map<Plane, TensorInfo> planes_;
  std::optional<TensorInfo> shape_;
  std::optional<TensorInfo> input_scale_;
};

}  // namespace shardfit
