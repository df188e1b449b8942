#pragma once

#include <bit>
#include <cstddef>
#include <cstdint>
#include <variant>

#include "device/rules.h"
#include "device/sampling.h"
#include "encoding/kv_layout.h"
#include "encoding/matrix.h"
#include "encoding/operands.h"

/// The arguments of each kernel. Every pointer is to the GPU's memory.
namespace shardfit::cuda {

/// A weight, or the first of a stack, with all worked out that would cost a kernel divisions.
struct PackedWeight {
  PackedWeight() = default;
  PackedWeight(const std::byte* start, const Matrix& shape, uint64_t stride = 0)
      : data(start),
        matrix(shape),
        scales(plane<std::byte>(Plane::scales)),
        zero_points(plane<int8_t>(Plane::zero_points)),
        order(plane<int32_t>(Plane::order)),
        divisor(plane<float>(Plane::divisor)),
        slot_bytes(stride),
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
  uint64_t slot_bytes = 0;  ///< From each plane to the same of the stack's next weight.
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
  int ring_pages = 0;

  /// What finds the pages of a token's sequence, and so tells sequences apart.
  constexpr int owner(const TokenRecord& token) const {
    return ring_pages > 0 ? token.sequence : token.page_table;
  }
  constexpr std::byte* head(int owner, int position, int index) const {
    const int page = ring_pages > 0 ? ring_page(ring_pages, owner, position)
                                    : page_tables[owner + position / int{kPageTokens}];
    return pages + layout.head_offset(page, index);
  }
};

/// Makes a kernel work on one row for each choice of an expert, with that expert's weights. Choice
/// i takes row i / `repeats` of the input, and gives row i of the output.
struct Routes {
  const Choice* choices = nullptr;  ///< Null where there are no experts.
  const int32_t* slots = nullptr;   ///< Null if each expert has the slot of its number.
  int count = 1;
  int repeats = 1;

  /// Negative if the row is to be left alone.
  constexpr int slot(int row) const {
    if (choices == nullptr) return 0;
    const auto expert = static_cast<int>(choices[row].expert);
    return slots == nullptr || expert < 0 ? expert : slots[expert];
  }
  constexpr int input_row(int row) const { return row / repeats; }
};

namespace call {

struct Embed {
  PackedWeight table;
  const TokenRecord* tokens = nullptr;
  Range held;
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
  NormForm form;
  float* out = nullptr;
};

/// How the heads of each token turn.
struct Angles {
  const float* table = nullptr;
  int rotated = 0;  ///< Of a head's values, and so the floats for each token. It may be 0.
};

struct Rope {
  const float* in = nullptr;
  Angles angles;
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
  Routes routes;
};

/// Puts the columns of rows in the order in which a weight stores its own.
struct Reorder {
  const float* in = nullptr;
  PackedWeight weight;
  int rows = 0;
  float* out = nullptr;
  Routes routes;
};

struct Select {
  const float* in = nullptr;
  const int32_t* chosen = nullptr;
  int rows = 0;
  int width = 0;
  float* out = nullptr;
};

struct Copy {
  const float* in = nullptr;
  int in_width = 0;
  Range columns;
  int first_column = 0;
  int rows = 0;
  int width = 0;
  float* out = nullptr;
};

struct Activate {
  const float* in = nullptr;
  int64_t count = 0;
  Activation activation;
  float* out = nullptr;
};

struct Route {
  const float* scores = nullptr;
  int rows = 0;
  int experts = 0;
  Routing routing;
  Choice* out = nullptr;
};

/// Moves rows between the order of the choices and that of the experts. Sorted row i belongs to row
/// `indices[i] / repeats` of the other side.
struct SortRows {
  const float* in = nullptr;
  const int32_t* indices = nullptr;
  int repeats = 1;
  bool back = false;  ///< The sorted side is the input.
  int rows = 0;
  int width = 0;
  float* out = nullptr;
};

/// Joins the two products inside experts, whose values are `step` floats apart. If that is 1, the
/// output may lie on either.
struct Gate {
  const float* gates = nullptr;
  const float* ups = nullptr;
  int step = 1;
  int64_t count = 0;
  Gating gating;
  float* out = nullptr;
};

struct Mix {
  const float* in = nullptr;
  const Choice* choices = nullptr;
  int rows = 0;
  int chosen = 0;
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
  Routes routes;      ///< With any choices, `rows` is 1.
  PackedWeight norm;  ///< Applied to the input first. It is not centred.
  NormForm form;
  /// Unless this is none, the first of two parts is not stored but gates the second, or the even
  /// rows of a single part gate its odd ones.
  Epilogue gate = Epilogue::none;
  Gating gating;  ///< Of `silu_gate`.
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
  bool unscrambles = false;  ///< It gives f32, and puts reordered columns in their true order.
};

/// Rounds keys and values into the cache. With angles it rotates the keys on their way, and the
/// queries too.
struct Store {
  PagedCache cache;
  int rows = 0;
  const float* keys = nullptr;
  const float* values = nullptr;
  Angles angles;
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
  float soft_cap = 0;
  PackedWeight sinks;
  int splits = 1;  ///< Of each context. More than one go through `partials`.
  float* partials = nullptr;
  float* out = nullptr;
};

/// Each sequence's `op::Convolve`.
struct Convolve {
  const float* in = nullptr;
  PackedWeight weight;
  const TokenRecord* tokens = nullptr;
  int rows = 0;
  int sequences = 0;
  float* history = nullptr;
  float* out = nullptr;
};

/// Each sequence's `op::Delta`.
struct Delta {
  const float* queries = nullptr;
  const float* keys = nullptr;
  const float* values = nullptr;
  const float* steps = nullptr;
  const float* strengths = nullptr;
  PackedWeight log_rates;
  PackedWeight step_biases;
  DeltaHeads heads;
  const TokenRecord* tokens = nullptr;
  int rows = 0;
  int sequences = 0;
  float* states = nullptr;
  float* out = nullptr;
};

/// Reads the weight in place, once for every `gpu::kDirectRows` rows.
struct HeadProduct {
  const float* in = nullptr;
  PackedWeight weight;
  HeadRows form;
  int rows = 0;
  int heads = 0;
  bool adds = false;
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

struct Checksum {
  const std::byte* memory = nullptr;
  uint64_t bytes = 0;
  uint64_t factor = 1;
  uint64_t* total = nullptr;
};

}  // namespace call

using KernelCall =
    std::variant<call::Embed, call::Norm, call::Rope, call::Round, call::Reorder, call::Select,
                 call::Copy, call::Activate, call::Route, call::SortRows, call::Gate, call::Mix,
                 call::Finish, call::Product, call::Narrow, call::DecodeTile, call::Store,
                 call::Attend, call::Convolve, call::Delta, call::HeadProduct, call::Sample,
                 call::Scan, call::Checksum, rule::Any>;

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

/// An `op::Multiply` of floats.
struct FloatGemm {
  struct Side {
    float* data = nullptr;
    int stride = 0;
    int64_t batch_stride = 0;
    bool transposed = false;
  };

  Side left;
  Side right;
  Side out;
  int rows = 0;
  int columns = 0;
  int depth = 0;
  int batch = 1;
  bool adds = false;
  bool may_round = false;
};

}  // namespace shardfit::cuda
