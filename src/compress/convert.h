#pragma once

#include <map>
#include <span>
#include <vector>

#include "checkpoint/checkpoint_writer.h"
#include "compress/pieces.h"
#include "compress/selection.h"
#include "encoding/quantize.h"

namespace shardfit {

/// Turns one tensor into those that a format stores for it, a piece at a time.
class Converter {
 public:
  /// With `wide_scales`, 16-bit scales are stored as F32: transformers expands in their type.
  Converter(const Conversion& conversion, CompressedFormat format, bool wide_scales);

  std::vector<TensorInfo> outputs() const;
  const Cut& cut() const { return cut_; }
  /// What the calls below take as `scratch`, and that with all that they allocate.
  uint64_t scratch_bytes() const;
  uint64_t working_bytes() const;

  float largest(std::span<const File> shards, Range rows, std::byte* scratch) const;
  /// Any number of threads may convert pieces at once. `largest` is as for `quantize`.
  Distortion convert(std::span<const File> shards, Range rows, float largest, std::byte* scratch,
                     const CheckpointWriter& writer) const;
  /// The planes of some rows that were quantized elsewhere.
  void write(Range rows, const std::byte* packed, const CheckpointWriter& writer) const;
  /// For `Treatment::static_inputs`: from the largest magnitude among the inputs.
  void write_input_scale(float largest, const CheckpointWriter& writer) const;

 private:
  void declare(CompressedFormat format);
  /// To the start of `scratch`.
  PlainRows read(std::span<const File> shards, Range rows, std::byte* scratch) const;
  uint64_t plain_piece_bytes() const;

  const Conversion& conversion_;
  Matrix plain_;  // A tensor that is copied is one column, of bytes unless it must be finite.
  Matrix quantized_;
  bool widens_scales_ = false;
  Cut cut_;
  std::map<Plane, TensorInfo> planes_;
  std::optional<TensorInfo> shape_;
  std::optional<TensorInfo> input_scale_;
};

}  // namespace shardfit
