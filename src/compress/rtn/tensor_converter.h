// Quantizes one source tensor, and writes the tensors that the output format stores for it.
#pragma once

#include <map>
#include <span>
#include <vector>

#include "checkpoint/row_blocks.h"
#include "checkpoint/safetensors/shard_writer.h"
#include "compress/selection.h"
#include "quant/quantize.h"

namespace shardfit {

/// Converts one tensor that has a scheme, one row block at a time.
class TensorConverter {
 public:
  /// With `f32_scales`, 16-bit scales are stored as F32, because transformers dequantizes in the
  /// dtype of the scales.
  TensorConverter(const TensorConversion& conversion, CompressedFormat format, bool f32_scales);

  std::vector<TensorInfo> outputs() const;
  const RowPartition& partition() const { return partition_; }
  /// Returns the size of the `scratch` buffer that the functions below take.
  uint64_t scratch_bytes() const;
  /// Returns `scratch_bytes` plus all the memory that those functions allocate.
  uint64_t working_bytes() const;

  /// Reads source rows into the start of `scratch`.
  FloatRows read(std::span<const File> shards, Range rows, std::byte* scratch) const;
  /// Quantizes one row block and writes it. Any number of threads may convert blocks at
  /// once. `tensor_absmax` is passed to `quantize`, which needs it for a global scale.
  QuantError convert(std::span<const File> shards, Range rows, float tensor_absmax,
                     std::byte* scratch, const ShardWriter& writer) const;
  /// Writes rows that are already quantized, for example by GPTQ. `packed` holds their codes,
  /// scales and other planes.
  void write(Range rows, const std::byte* packed, const ShardWriter& writer) const;
  /// Writes the scale for `LayerRecipe::static_input_scale`, given the largest input magnitude.
  void write_input_scale(float input_absmax, const ShardWriter& writer) const;

 private:
  uint64_t source_block_bytes() const;

  const TensorConversion& conversion_;
  Matrix source_matrix_;
  Matrix quantized_matrix_;
  bool upcasts_scales_ = false;
  RowPartition partition_;
  std::map<Plane, TensorInfo> planes_;
  std::optional<TensorInfo> shape_;
  std::optional<TensorInfo> input_scale_;
};

}  // namespace shardfit
