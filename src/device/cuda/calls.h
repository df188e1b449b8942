#pragma once

#include <cstddef>
#include <cstdint>
#include <variant>

#include "device/sampling.h"
#include "encoding/kv_layout.h"
#include "encoding/matrix.h"
#include "encoding/operands.h"

/// The arguments of each kernel. Every pointer is to the GPU's memory.
namespace shardfit::cuda {

struct PackedWeight {
  const std::byte* data = nullptr;  ///< Null for a bias or a norm that is not there.
  Matrix matrix;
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

/// Up to `gpu::kDirectRows` rows times a few weights of one encoding, read in place.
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

using KernelCall = std::variant<call::Embed, call::Norm, call::Rope, call::Select, call::Finish,
                                call::Product, call::Narrow, call::DecodeTile, call::Store,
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
