// The arguments of each CUDA kernel and cuBLAS call. Every pointer is to GPU memory.

#pragma once

#include <bit>
#include <cstddef>
#include <cstdint>
#include <variant>

#include "device/rowwise_ops.h"
#include "device/sampling.h"
#include "quant/kv_layout.h"
#include "quant/matrix.h"
#include "quant/op_params.h"

namespace shardfit::cuda {

/// A weight, or the first of several stacked expert weights. Some values are precomputed, so that
/// kernels need not divide.
struct PackedWeight {
  PackedWeight() = default;
  PackedWeight(const std::byte* start, const Matrix& shape, uint64_t stride = 0)
      : data(start),
        matrix(shape),
        scales(plane<std::byte>(Plane::scales)),
        zero_points(plane<int8_t>(Plane::zero_points)),
        permutation(plane<int32_t>(Plane::permutation)),
        global_scale(plane<float>(Plane::global_scale)),
        slot_bytes(stride),
        row_bytes(shape.row_bytes()),
        bits(bits_of(shape.encoding)),
        groups(static_cast<int>(shape.groups())),
        group_shift(groups == 1 ? 31 : std::countr_zero<uint64_t>(shape.scaling.group)) {}

  /// Returns whether kernels can load eight columns at a time, with one scale for all eight.
  bool is_vectorizable() const {
    const bool is_small_float =
        matrix.encoding == Encoding::e4m3 || matrix.encoding == Encoding::e2m1;
    const bool even_groups =
        groups == 1 || (group_shift >= 3 && matrix.scaling.group == int64_t{1} << group_shift);
    return matrix.columns % 8 == 0 && (!is_quantized(matrix.encoding) || even_groups) &&
           !(is_small_float && zero_points != nullptr);
  }

  const std::byte* data = nullptr;  ///< Null for an absent bias or norm weight.
  Matrix matrix;
  // Each of these is null if the weight lacks that plane.
  const std::byte* scales = nullptr;
  const int8_t* zero_points = nullptr;
  const int32_t* permutation = nullptr;
  const float* global_scale = nullptr;
  uint64_t slot_bytes = 0;  ///< Distance from one stacked weight to the next.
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

/// One layer's KV cache, with the positions and page tables of the call's tokens.
struct PagedCache {
  std::byte* pages = nullptr;
  KvLayout layout;
  const TokenRecord* tokens = nullptr;
  const int32_t* page_tables = nullptr;
  int ring_pages = 0;

  /// Returns a number that identifies a token's sequence. `head` uses it to find the pages.
  constexpr int sequence_key(const TokenRecord& token) const {
    return ring_pages > 0 ? token.sequence : token.page_table;
  }
  constexpr std::byte* head(int key, int position, int index) const {
    const int page = ring_pages > 0 ? ring_page(ring_pages, key, position)
                                    : page_tables[key + position / int{kPageTokens}];
    return pages + layout.head_offset(page, index);
  }
};

/// Makes a kernel process one row for each (token, expert) pair, with that expert's weights. Pair i
/// reads input row i / `outputs_per_input`, and writes output row i.
struct ExpertRoutes {
  const RoutedExpert* routed_experts = nullptr;  ///< Null outside MoE layers.
  /// The weight slot of each expert. Null if expert i is in slot i.
  const int32_t* slots = nullptr;
  int count = 1;
  int outputs_per_input = 1;

  /// Returns the weight slot for a row, or a negative number if the row must be skipped.
  constexpr int slot(int row) const {
    if (routed_experts == nullptr) return 0;
    const auto expert = static_cast<int>(routed_experts[row].expert);
    return slots == nullptr || expert < 0 ? expert : slots[expert];
  }
  constexpr int input_row(int row) const { return row / outputs_per_input; }
};

namespace call {

struct Embed {
  PackedWeight embedding;
  const TokenRecord* tokens = nullptr;
  Range local_rows;
  bool gathered = false;
  bool by_position = false;
  float scale = 1;
  int rows = 0;
  float* out = nullptr;
};

struct Norm {
  const float* in = nullptr;
  int runs = 0;
  PackedWeight weight;
  PackedWeight bias;
  NormParams params;
  float* out = nullptr;
};

/// The RoPE cosines and sines of each token.
struct RopeAngles {
  const float* table = nullptr;
  /// Number of rotated values in a head, or 0. The table has this many floats per token.
  int rotary_dim = 0;
};

struct Rope {
  const float* in = nullptr;
  RopeAngles angles;
  int rows = 0;
  int width = 0;
  int head_dim = 0;
  float* out = nullptr;
};

struct FakeQuant {
  const float* in = nullptr;
  int rows = 0;
  int width = 0;
  ActivationQuant quant;
  PackedWeight scale;
  PackedWeight zero_point;
  const TokenRecord* tokens = nullptr;
  const int32_t* token_indices = nullptr;  ///< The token of each row. Null if row i is token i.
  float* out = nullptr;
  ExpertRoutes routes;
};

/// Permutes the input's columns to match the stored column order of an `act_order` weight.
struct PermuteColumns {
  const float* in = nullptr;
  PackedWeight weight;
  int rows = 0;
  float* out = nullptr;
  ExpertRoutes routes;
};

struct CopyColumns {
  const float* in = nullptr;
  int in_width = 0;
  Range columns;
  int first_column = 0;
  int rows = 0;
  int width = 0;
  float* out = nullptr;
};

struct Unary {
  const float* in = nullptr;
  int64_t count = 0;
  UnaryOp unary_op;
  float* out = nullptr;
};

struct Route {
  const float* scores = nullptr;
  int rows = 0;
  int experts = 0;
  RouterParams router;
  RoutedExpert* out = nullptr;
};

/// Copies row `indices[i] / outputs_per_input` of the input to row i of the output.
struct GatherRows {
  const float* in = nullptr;
  const int32_t* indices = nullptr;
  int outputs_per_input = 1;
  bool scatter = false;  ///< Copies row i of the input to the indexed row of the output instead.
  int rows = 0;
  int width = 0;
  float* out = nullptr;
};

/// Applies an expert's gated activation to its gate and up outputs. In both, consecutive values are
/// `stride` floats apart. With a stride of 1, the output may alias either input.
struct Glu {
  const float* gates = nullptr;
  const float* ups = nullptr;
  int stride = 1;
  int64_t count = 0;
  GluParams glu;
  float* out = nullptr;
};

struct MoeCombine {
  const float* in = nullptr;
  const RoutedExpert* routed_experts = nullptr;
  int rows = 0;
  int top_k = 0;
  int width = 0;
  float* out = nullptr;
};

/// The destination of a matmul: out = epilogue(other, matmul + bias). Rows are `stride` floats
/// apart.
struct MatmulOutput {
  PackedWeight bias;
  Epilogue epilogue = Epilogue::none;
  const float* other = nullptr;
  float* out = nullptr;
  int64_t stride = 0;
};

/// Scales the rows of `in`, applies the bias and epilogue, and writes to the target. `in` has the
/// layout of the target and may alias it.
struct ApplyEpilogue {
  const float* in = nullptr;
  const float* row_scales = nullptr;  ///< May be null.
  int rows = 0;
  int columns = 0;
  MatmulOutput target;
};

/// Multiplies up to `gpu::kMaxGemvRows` input rows by a few weight matrices, straight from their
/// stored form. All the weights must satisfy `gpu::can_share_launch`.
struct Gemv {
  static constexpr int kMaxParts = 3;
  struct Part {
    PackedWeight weight;
    MatmulOutput target;
  };

  const float* in = nullptr;
  int rows = 0;
  ExpertRoutes routes;  ///< In an MoE layer, `rows` is 1.
  PackedWeight norm;    ///< Weight of an optional RMSNorm that is applied to the input first.
  NormParams params;
  /// An optional fused gated activation. With two `parts`, the first one's output gates the
  /// second's and is not stored. With one part, the weight's even rows gate its odd rows.
  Epilogue gate = Epilogue::none;
  GluParams glu;  ///< Used only with `silu_gate`.
  int part_count = 0;
  Part parts[kMaxParts];
};

/// Converts rows to 16-bit floats for cuBLAS. For f16, each row is scaled to fit the range, and
/// `row_scales` receives the factors that undo the scaling.
struct Downcast {
  const float* in = nullptr;
  int rows = 0;
  int columns = 0;
  Encoding encoding = Encoding::bf16;
  uint16_t* out = nullptr;
  float* row_scales = nullptr;
};

/// Dequantizes rows of a weight to f32 or bf16 for cuBLAS.
struct DecodeTile {
  PackedWeight weight;
  int first_row = 0;
  int rows = 0;
  Encoding encoding = Encoding::f32;
  std::byte* out = nullptr;
  bool unpermute = false;  ///< Restores the original column order. The output is then always f32.
};

/// Writes keys and values into the KV cache. With `angles`, it first applies RoPE to the keys, and
/// writes the rotated queries too.
struct StoreKv {
  PagedCache cache;
  int rows = 0;
  const float* keys = nullptr;
  const float* values = nullptr;
  RopeAngles angles;
  int query_heads = 0;
  const float* queries = nullptr;
  float* rotated_queries = nullptr;
};

struct PagedAttention {
  PagedCache cache;
  int rows = 0;
  int group = 0;  ///< Number of query heads for each KV head (GQA).
  const float* queries = nullptr;
  int window = 0;
  float scale = 0;
  float soft_cap = 0;
  PackedWeight sinks;
  /// Number of parts that each context is split into. If above 1, `partials` must be set.
  int splits = 1;
  float* partials = nullptr;
  float* out = nullptr;
};

struct CausalConv1d {
  const float* in = nullptr;
  PackedWeight weight;
  const TokenRecord* tokens = nullptr;
  int rows = 0;
  int sequences = 0;
  float* conv_state = nullptr;
  float* out = nullptr;
};

struct GatedDeltaNet {
  const float* queries = nullptr;
  const float* keys = nullptr;
  const float* values = nullptr;
  const float* dt = nullptr;
  const float* beta = nullptr;
  PackedWeight a_log;
  PackedWeight dt_bias;
  DeltaNetShape heads;
  const TokenRecord* tokens = nullptr;
  int rows = 0;
  int sequences = 0;
  float* states = nullptr;
  float* out = nullptr;
};

/// Runs `op::PerHeadMatmul`. It reads the weight in place, once for every `gpu::kMaxGemvRows` rows.
struct PerHeadMatmul {
  const float* in = nullptr;
  PackedWeight weight;
  PerHeadRows head_rows;
  int rows = 0;
  int heads = 0;
  bool accumulate = false;
  float* out = nullptr;
};

struct Sample {
  float* scores = nullptr;
  int count = 0;
  Sampling sampling;
  const TokenId* penalized = nullptr;
  int penalized_count = 0;
  double uniform = 0;
  SampleResult* out = nullptr;
};

struct Scan {
  const std::byte* memory = nullptr;
  uint64_t bytes = 0;
};

struct Checksum {
  const std::byte* memory = nullptr;
  uint64_t bytes = 0;
  uint64_t factor = 1;
  uint64_t* total = nullptr;
};

}  // namespace call

using KernelCall =
    std::variant<call::Embed, call::Norm, call::Rope, call::FakeQuant, call::PermuteColumns,
                 call::CopyColumns, call::Unary, call::Route, call::GatherRows, call::Glu,
                 call::MoeCombine, call::ApplyEpilogue, call::Gemv, call::Downcast,
                 call::DecodeTile, call::StoreKv, call::PagedAttention, call::CausalConv1d,
                 call::GatedDeltaNet, call::PerHeadMatmul, call::Sample, call::Scan, call::Checksum,
                 rowwise::Any>;

/// A cuBLAS call for a linear layer: out = in * transpose(weights), accumulated in f32.
struct LinearGemm {
  Encoding encoding = Encoding::f32;  ///< The type of both `in` and `weights`.
  bool quantize_activations = false;
  const void* in = nullptr;
  const void* weights = nullptr;
  int rows = 0;
  int outputs = 0;
  int columns = 0;
  float* out = nullptr;
  int stride = 0;
};

}  // namespace shardfit::cuda
