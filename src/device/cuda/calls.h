#pragma once

#include <bit>
#include <cstddef>
#include <cstdint>
#include <variant>

#include "device/sampling.h"
#include "encoding/kv_layout.h"
#include "encoding/matrix.h"
#include "encoding/operands.h"

/// The arguments of each kernel. Every pointer is to the GPU's memory.
namespace shardfit::cuda {

/// A weight, with all worked out that would cost a kernel divisions.
struct PackedWeight {
  PackedWeight() = default;
  PackedWeight(const std::byte* start, const Matrix& shape)
      : data(start),
        matrix(shape),
        scales(plane<std::byte>(Plane::scales)),
        zero_points(plane<int8_t>(Plane::zero_points)),
        order(plane<int32_t>(Plane::order)),
        divisor(plane<float>(Plane::divisor)),
        row_bytes(shape.row_bytes()),
        bits(bits_of(shape.encoding)),
        groups(static_cast<int>(shape.groups())),
        group_shift(groups == 1 ? 31 : std::countr_zero<uint64_t>(shape.scaling.group)) {}

  /// Whether each run of eight columns is whole, and has one scale.
  bool is_read_by_eights() const {
    const bool is_small_float =
        matrix.encoding == Encoding::e4m3 || matrix.encoding == Encoding::e2m1;
    const bool even_groups =
        groups == 1 || (group_shift >= 3 && matrix.scaling.group == int64_t{1} << group_shift);
    return matrix.columns % 8 == 0 && (!is_quantized(matrix.encoding) || even_groups) &&
           !(is_small_float && zero_points != nullptr);
  }

  const std::byte* data = nullptr;  ///< Null for a bias or a norm that is not there.
  Matrix matrix;
  // Null for a plane that it lacks.
  const std::byte* scales = nullptr;
  const int8_t* zero_points = nullptr;
  const int32_t* order = nullptr;
  const float* divisor = nullptr;
  uint64_t row_bytes = 0;
  int bits = 0;
  int groups = 0;
  int group_shift = 0;

 private:
  template <typename T>
  const T* plane(Plane which) const {
    return matrix.bytes(which) == 0 ? nullptr
                                    : reinterpret_cast<const T*>(data + matrix.offset(which));
  }
};

/// One layer's cache, and where the call's tokens lie in it.
struct PagedCache {
  std::byte* pages = nullptr;
  KvLayout layout;
  const TokenRecord* tokens = nullptr;
  const int32_t* page_tables = nullptr;

  constexpr std::byte* head(int table, int position, int index) const {
    return pages + layout.head_offset(page_tables[table + position / int{kPageTokens}], index);
  }
};

namespace call {

struct Embed {
  PackedWeight table;
  const TokenRecord* tokens = nullptr;  ///< Null if the table holds just the call's rows.
  int rows = 0;
  float* out = nullptr;
};

struct Norm {
  const float* in = nullptr;
  int runs = 0;
  PackedWeight weight;
  float epsilon = 0;
  float* out = nullptr;
};

struct Rope {
  const float* in = nullptr;
  const float* angles = nullptr;
  int rows = 0;
  int width = 0;
  int head_dim = 0;
  float* out = nullptr;
};

struct Round {
  const float* in = nullptr;
  int rows = 0;
  int width = 0;
  InputRounding rounding;
  PackedWeight scale;
  PackedWeight zero_point;
  const TokenRecord* tokens = nullptr;
  const int32_t* chosen = nullptr;  ///< The token of each row, unless that is its own number.
  float* out = nullptr;
};

/// Puts the columns of rows in the order in which a weight stores its own.
struct Reorder {
  const float* in = nullptr;
  const int32_t* order = nullptr;
  int rows = 0;
  int width = 0;
  float* out = nullptr;
};

struct Select {
  const float* in = nullptr;
  const int32_t* chosen = nullptr;
  int rows = 0;
  int width = 0;
  float* out = nullptr;
};

/// Where products go: out = epilogue(other, product + bias), in rows `stride` floats apart.
struct Target {
  PackedWeight bias;
  Epilogue epilogue = Epilogue::none;
  const float* other = nullptr;
  float* out = nullptr;
  int64_t stride = 0;
};

/// Sends values that are laid out like the target, and may lie in it, to the target.
struct Finish {
  const float* in = nullptr;
  const float* row_scales = nullptr;  ///< May be null.
  int rows = 0;
  int columns = 0;
  Target target;
};

/// Up to `gpu::kDirectRows` rows times a few weights that one reader serves, read in place.
struct Product {
  static constexpr int kMostParts = 3;
  struct Part {
    PackedWeight weight;
    Target target;
  };

  const float* in = nullptr;
  int rows = 0;
  PackedWeight norm;  ///< Applied to the input first.
  float epsilon = 0;
  bool gated = false;  ///< The first part is not stored, but gates the second.
  int part_count = 0;
  Part parts[kMostParts];
};

/// Rounds rows to 16 bits for cuBLAS. Rows of f16 are scaled to fit its range, and `row_scales`
/// gets the factors that undo that.
struct Narrow {
  const float* in = nullptr;
  int rows = 0;
  int columns = 0;
  Encoding encoding = Encoding::bf16;
  uint16_t* out = nullptr;
  float* row_scales = nullptr;
};

/// Decodes rows of a weight to f32 or bf16 for cuBLAS.
struct DecodeTile {
  PackedWeight weight;
  int first_row = 0;
  int rows = 0;
  Encoding encoding = Encoding::f32;
  std::byte* out = nullptr;
};

/// Rounds keys and values into the cache. With `angles` it rotates the keys on their way, and the
/// queries too.
struct Store {
  PagedCache cache;
  int rows = 0;
  const float* keys = nullptr;
  const float* values = nullptr;
  const float* angles = nullptr;
  int query_heads = 0;
  const float* queries = nullptr;
  float* rotated_queries = nullptr;
};

struct Attend {
  PagedCache cache;
  int rows = 0;
  int group = 0;  ///< The query heads for each head of the cache.
  const float* queries = nullptr;
  int window = 0;
  float scale = 0;
  int splits = 1;  ///< Of each context. More than one go through `partials`.
  float* partials = nullptr;
  float* out = nullptr;
};

struct Sample {
  float* scores = nullptr;
  int count = 0;
  Sampling sampling;
  const TokenId* penalized = nullptr;
  int penalized_count = 0;
  double uniform = 0;
  Pick* out = nullptr;
};

struct Scan {
  const std::byte* memory = nullptr;
  uint64_t bytes = 0;
};

}  // namespace call

using KernelCall =
    std::variant<call::Embed, call::Norm, call::Rope, call::Round, call::Reorder, call::Select,
                 call::Finish, call::Product, call::Narrow, call::DecodeTile, call::Store,
                 call::Attend, call::Sample, call::Scan>;

/// For cuBLAS: out = in times the transposed weights, summed in floats.
struct Gemm {
  Encoding encoding = Encoding::f32;  ///< Of both sides.
  bool may_round = false;
  const void* in = nullptr;
  const void* weights = nullptr;
  int rows = 0;
  int outputs = 0;
  int columns = 0;
  float* out = nullptr;
  int stride = 0;
};

}  // namespace shardfit::cuda
