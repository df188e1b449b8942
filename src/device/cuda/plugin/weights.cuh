// Readers that dequantize packed weights inside kernels. A reader covers one row of a weight, and
// gives its columns in stored order. `slot` selects one of several stacked expert weights. `load`
// fetches `kWidth` weights at once. `decode` converts them to floats, and returns a scale that the
// caller must still apply. The two are separate so that `kInFlight` loads can overlap.

#pragma once

#include <type_traits>

#include "device/cuda/plugin/codes.cuh"

namespace shardfit::cuda {

__device__ inline const std::byte* start_of_row(const PackedWeight& weight, int row, int slot) {
  return in_slot(weight, weight.data, slot) + row * weight.row_bytes;
}

class RowScales {
 public:
  struct Loaded {
    uint32_t scale;
    int zero;
  };

  __device__ RowScales(const PackedWeight& weight, int row, int slot)
      : weight_(&weight),
        slot_(slot),
        global_scale_(
            weight.global_scale == nullptr ? 1 : *in_slot(weight, weight.global_scale, slot)) {
    const Scaling& scaling = weight.matrix.scaling;
    const int block =
        (static_cast<int>(scaling.skipped_rows) + row) / static_cast<int>(scaling.block_rows);
    first_ = int64_t{block} * weight.groups;
  }

  __device__ Loaded load(int group) const {
    const int64_t at = first_ + group;
    const uint64_t bytes = bytes_of(weight_->matrix.scaling.type);
    const std::byte* scales = in_slot(*weight_, weight_->scales, slot_);
    return {
        bytes == 2   ? reinterpret_cast<const uint16_t*>(scales)[at]
        : bytes == 4 ? reinterpret_cast<const uint32_t*>(scales)[at]
                     : reinterpret_cast<const uint8_t*>(scales)[at],
        weight_->zero_points == nullptr ? 0 : in_slot(*weight_, weight_->zero_points, slot_)[at]};
  }

  /// Returns the scale without the global scale, which is applied once to the finished sum.
  __device__ float scale(const Loaded& loaded) const {
    switch (weight_->matrix.scaling.type) {
      case ScaleType::f32:
        return __uint_as_float(loaded.scale);
      case ScaleType::f16:
        return upcast(Encoding::f16, loaded.scale);
      case ScaleType::bf16:
        return upcast(Encoding::bf16, loaded.scale);
      case ScaleType::e4m3:
        return E4m3::kUnit * upcast(Encoding::f16, E4m3::as_halves(loaded.scale << 8));
      default:
        return fmaxf(__uint_as_float(loaded.scale << 23), 0x1p-127F);
    }
  }

  __device__ float global_scale() const { return global_scale_; }

 private:
  const PackedWeight* weight_;
  int64_t first_;
  int slot_;
  float global_scale_;
};

/// The fallback reader for any encoding and shape. It loads one weight at a time.
class GenericRow {
 public:
  static constexpr int kWidth = 1;
  static constexpr int kInFlight = 1;
  using Chunk = float;

  __device__ GenericRow(const PackedWeight& weight, int row, int slot = 0)
      : weight_(&weight), row_(start_of_row(weight, row, slot)), scales_(weight, row, slot) {}

  __device__ Chunk load(int column) const {
    const Matrix& matrix = weight_->matrix;
    if (!is_quantized(matrix.encoding)) return element(matrix.encoding, row_, column);
    const RowScales::Loaded loaded = scales_.load(column / static_cast<int>(matrix.scaling.group));
    return (code(column) - loaded.zero) * (scales_.scale(loaded) / scales_.global_scale());
  }

  __device__ float decode(Chunk chunk, float (&values)[kWidth]) const {
    values[0] = chunk;
    return 1;
  }

  __device__ float global_scale() const { return 1; }

 private:
  __device__ float code(int column) const {
    const int bits = weight_->bits;
    const auto* bytes = reinterpret_cast<const uint8_t*>(row_) + column * bits / 8;
    const int shift = column * bits % 8;
    const uint32_t field =
        ((shift + bits > 8 ? bytes[1] << 8 : 0) | bytes[0]) >> shift & ((1 << bits) - 1);
    switch (weight_->matrix.encoding) {
      case Encoding::e4m3:
        return E4m3::kUnit * upcast(Encoding::f16, E4m3::as_halves(field << 8));
      case Encoding::e2m1:
        return E2m1::kUnit * upcast(Encoding::f16, E2m1::as_halves(field << 12));
      case Encoding::int8:
        return static_cast<int8_t>(field);
      default:
        return static_cast<int>(field) - (1 << (bits - 1));
    }
  }

  const PackedWeight* weight_;
  const std::byte* row_;
  RowScales scales_;
};

/// The reader for unquantized weights. They are read only once, so `__ldcs` marks them to be
/// evicted from the caches first.
template <Encoding kEncoding>
struct FloatRow {
  static constexpr int kWidth = 8;
  static constexpr int kInFlight = 4;
  static constexpr int kLoads = kEncoding == Encoding::f32 ? 2 : 1;
  struct Chunk {
    uint4 parts[kLoads];
  };

  __device__ FloatRow(const PackedWeight& weight, int row, int slot = 0)
      : row_(reinterpret_cast<const uint4*>(start_of_row(weight, row, slot))) {}

  __device__ Chunk load(int column) const {
    Chunk chunk;
#pragma unroll
    for (int i = 0; i < kLoads; ++i) chunk.parts[i] = __ldcs(row_ + column / kWidth * kLoads + i);
    return chunk;
  }

  __device__ float decode(const Chunk& chunk, float (&values)[kWidth]) const {
    if constexpr (kEncoding == Encoding::f32) {
#pragma unroll
      for (int i = 0; i < kLoads; ++i) {
        values[4 * i] = __uint_as_float(chunk.parts[i].x);
        values[4 * i + 1] = __uint_as_float(chunk.parts[i].y);
        values[4 * i + 2] = __uint_as_float(chunk.parts[i].z);
        values[4 * i + 3] = __uint_as_float(chunk.parts[i].w);
      }
    } else {
      upcast_eight(kEncoding, chunk.parts[0], values);
    }
    return 1;
  }

  __device__ float global_scale() const {
    return 1;
  }

 private:
  const uint4* row_;
};

/// The reader for quantized weights whose group size is a power of two or a whole row. The `kWidth`
/// weights of one load then share a scale.
template <typename Codes>
class QuantizedRow {
 public:
  static constexpr int kWidth = 8;
  static constexpr int kInFlight = 32 / sizeof(typename Codes::Packed);
  struct Chunk {
    typename Codes::Packed codes;
    RowScales::Loaded scaling;
  };

  __device__ QuantizedRow(const PackedWeight& weight, int row, int slot = 0)
      : weight_(&weight), codes_(start_of_row(weight, row, slot)), scales_(weight, row, slot) {}

  __device__ Chunk load(int column) const {
    return {Codes::load(*weight_, codes_, column / kWidth),
            scales_.load(column >> weight_->group_shift)};
  }

  __device__ float decode(const Chunk& chunk, float (&values)[kWidth]) const {
    Codes::decode(*weight_, chunk.codes, chunk.scaling.zero, values);
    return Codes::kUnit * scales_.scale(chunk.scaling);
  }

  __device__ float global_scale() const { return scales_.global_scale(); }

 private:
  const PackedWeight* weight_;
  const std::byte* codes_;
  RowScales scales_;
};

/// Calls `use` with the `std::type_identity` of the fastest reader for a weight.
template <typename Use>
cudaError_t with_reader(const PackedWeight& weight, const Use& use) {
  if (!weight.is_vectorizable()) return use(std::type_identity<GenericRow>());
  switch (weight.matrix.encoding) {
    case Encoding::f32:
      return use(std::type_identity<FloatRow<Encoding::f32>>());
    case Encoding::f16:
      return use(std::type_identity<FloatRow<Encoding::f16>>());
    case Encoding::bf16:
      return use(std::type_identity<FloatRow<Encoding::bf16>>());
    case Encoding::e4m3:
      return use(std::type_identity<QuantizedRow<E4m3>>());
    case Encoding::e2m1:
      return use(std::type_identity<QuantizedRow<E2m1>>());
    case Encoding::int8:
    case Encoding::uint8:
      return use(std::type_identity<QuantizedRow<Bytes>>());
    case Encoding::uint4:
      return use(std::type_identity<QuantizedRow<Nibbles>>());
    default:
      return use(std::type_identity<QuantizedRow<FewBits>>());
  }
}

}  // namespace shardfit::cuda
