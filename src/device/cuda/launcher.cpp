#include "device/cuda/launcher.h"

#include <algorithm>

#include "base/error.h"
#include "device/cuda/experts.h"
#include "quant/gpu_workspace.h"

namespace shardfit::cuda {
namespace {

constexpr int64_t kBlasTileRows = 64;  // Multiples of this get cuBLAS's fastest kernels.

PackedWeight packed(const Weight& weight) {
  return {address(weight.region), weight.matrix};
}

PackedWeight packed(const std::optional<Weight>& weight) {
  return weight ? packed(*weight) : PackedWeight();
}

call::Target target_of(const op::Linear& linear, int64_t first_row) {
  const int64_t start = first_row * linear.out.width + linear.first_column;
  return {packed(linear.bias), linear.epilogue,
          linear.epilogue == Epilogue::none ? nullptr : floats(linear.other) + start,
          floats(linear.out) + start, linear.out.width};
}

call::Angles angles_of(const op::Rope& rope) {
  return {address<float>(rope.angles), as_int(rope.rotated)};
}

}  // namespace

Region aligned(const Region& workspace) {
  const auto start = reinterpret_cast<uintptr_t>(address(workspace));
  const uint64_t skipped = std::min(round_up(start, gpu::kArrayAlignment) - start, workspace.bytes);
  return workspace.part(skipped, workspace.bytes - skipped);
}

void Launcher::operator()(const op::Embed& embed) const {
  launch(call::Embed{packed(embed.table), address<TokenRecord>(regions.tokens), embed.held,
                     embed.gathered, embed.by_position, embed.scale, rows(embed.out),
                     floats(embed.out)});
}

void Launcher::operator()(const op::Norm& norm) const {
  const int runs = as_int(rows(norm.out) * norm.out.width / norm.weight.matrix.columns);
  launch(call::Norm{floats(norm.in), runs, packed(norm.weight), packed(norm.bias), norm.form,
                    floats(norm.out)});
}

void Launcher::operator()(const op::Rope& rope) const {
  launch(call::Rope{floats(rope.in), angles_of(rope), rows(rope.out), as_int(rope.out.width),
                    as_int(rope.head_dim), floats(rope.out)});
}

void Launcher::operator()(const op::Convolve& convolution) const {
  const int64_t each = (convolution.taps() - 1) * convolution.in.width;
  launch(call::Convolve{floats(convolution.in), packed(convolution.weight),
                        address<TokenRecord>(regions.tokens), rows(convolution.out),
                        as_int(convolution.history.word_count() / each),
                        address<float>(convolution.history), floats(convolution.out)});
}

void Launcher::operator()(const op::Delta& delta) const {
  launch(call::Delta{floats(delta.queries), floats(delta.keys), floats(delta.values),
                     floats(delta.steps), floats(delta.strengths), packed(delta.log_rates),
                     packed(delta.step_biases), delta.heads, address<TokenRecord>(regions.tokens),
                     rows(delta.out), as_int(delta.sequences()), address<float>(delta.states),
                     floats(delta.out)});
}

void Launcher::operator()(const op::Activate& activate) const {
  launch(call::Activate{floats(activate.in), rows(activate.out) * activate.out.width,
                        activate.activation, floats(activate.out)});
}

void Launcher::operator()(const op::Route& route) const {
  launch(call::Route{floats(route.in), rows(route.out), as_int(route.in.width), route.routing,
                     address<RoutedExpert>(route.out.region)});
}

void Launcher::operator()(const op::Experts& experts) const {
  launch_experts(*this, experts);
}

void Launcher::operator()(const op::Mix& mix) const {
  launch(call::Mix{floats(mix.in), address<RoutedExpert>(mix.choices.region), rows(mix.out),
                   as_int(mix.in.width / mix.out.width), as_int(mix.out.width), floats(mix.out)});
}

void Launcher::operator()(const op::Combine& combine) const {
  launch(call::Finish{
      floats(combine.in),
      nullptr,
      rows(combine.out),
      as_int(combine.out.width),
      {{}, combine.epilogue, floats(combine.other), floats(combine.out), combine.out.width}});
}

void Launcher::operator()(const op::Select& select) const {
  launch(call::Select{floats(select.in), address<int32_t>(regions.outputs), rows(select.out),
                      as_int(select.out.width), floats(select.out)});
}

void Launcher::operator()(const op::Copy& copy) const {
  launch(call::Copy{floats(copy.in), as_int(copy.in.width), copy.columns, as_int(copy.first_column),
                    rows(copy.out), as_int(copy.out.width), floats(copy.out)});
}

void Launcher::operator()(const op::Round& round) const {
  launch(call::Round{floats(round.in), rows(round.out), as_int(round.out.width), round.rounding,
                     packed(round.scale), packed(round.zero_point),
                     address<TokenRecord>(regions.tokens),
                     round.in.rows == RowKind::tokens ? nullptr : address<int32_t>(regions.outputs),
                     floats(round.out)});
}

void Launcher::operator()(const Products& products) const {
  const op::Linear& first = products.linears.front();
  const float* in = floats(first.in) + sizes.first_input_row(first) * first.in.width;
  const Region workspace = aligned(regions.workspace);
  const uint64_t reordered = gpu::permuted_bytes(rows(first.out), first.weight.matrix);
  if (reordered > workspace.bytes) {
    fail("the plan's gpu_workspace_bytes is too small for weights with a g_idx; plan again");
  }
  if (reordered > 0) {
    launch(call::Reorder{in, packed(first.weight), rows(first.out), address<float>(workspace)});
    in = address<float>(workspace);
  }
  if (rows(first.out) <= gpu::kMaxGemvRows ||
      !multiply_with_blas(products, in, workspace.part(reordered, workspace.bytes - reordered))) {
    multiply_directly(products, products.norm ? floats(products.norm->in) : in);
  }
}

void Launcher::multiply_directly(const Products& products, const float* in) const {
  const op::Linear& first = products.linears.front();
  for (int64_t row = 0; row < rows(first.out); row += gpu::kMaxGemvRows) {
    call::Product product{
        .in = in + row * first.in.width,
        .rows = as_int(std::min(gpu::kMaxGemvRows, rows(first.out) - row)),
        .norm = products.norm ? packed(products.norm->weight) : PackedWeight(),
        .form = products.norm ? products.norm->form : NormParams(),
        .gate = products.gated ? products.linears.back().epilogue : Epilogue::none};
    for (const op::Linear& linear : products.linears) {
      product.parts[product.part_count++] = {packed(linear.weight), target_of(linear, row)};
    }
    launch(product);
  }
}

bool Launcher::multiply_with_blas(const Products& products, const float* in,
                                  const Region& workspace) const {
  const op::Linear& first = products.linears.front();
  const Matrix& stored = first.weight.matrix;
  const Matrix one_row{gpu::gemm_encoding(stored.encoding, first.may_round), 1, stored.columns};
  const bool narrows = one_row.encoding != Encoding::f32;
  const bool decodes = one_row.encoding != stored.encoding;
  const int count = rows(first.out);
  const int columns = as_int(stored.columns);
  const uint64_t narrowed = narrows ? gpu::downcast_bytes(count, columns) : 0;
  if (narrowed + (decodes ? one_row.bytes() : 0) > workspace.bytes) return false;

  if (products.norm) (*this)(*products.norm);
  Gemm gemm{one_row.encoding, first.may_round, in, nullptr, count, 0, columns};
  float* row_scales = nullptr;
  if (narrows) {
    if (one_row.encoding == Encoding::f16) {
      row_scales = address<float>(workspace.part(narrowed, 0)) - count;
    }
    launch(call::Narrow{in, count, columns, one_row.encoding, address<uint16_t>(workspace),
                        row_scales});
    gemm.in = address(workspace);
  }

  std::byte* tile = address(workspace) + narrowed;
  auto tile_rows = static_cast<int64_t>((workspace.bytes - narrowed) / one_row.bytes());
  if (tile_rows > kBlasTileRows) tile_rows -= tile_rows % kBlasTileRows;
  for (const op::Linear& linear : products.linears) {
    const int outputs = as_int(linear.weight.matrix.rows);
    const call::Target target = target_of(linear, 0);
    for (int row = 0; row < outputs; row += gemm.outputs) {
      gemm.outputs = decodes ? as_int(std::min<int64_t>(tile_rows, outputs - row)) : outputs;
      if (decodes) {
        launch(call::DecodeTile{packed(linear.weight), row, gemm.outputs, one_row.encoding, tile});
      }
      gemm.weights = decodes ? tile : address(linear.weight.region);
      gemm.out = target.out + row;
      gemm.stride = as_int(target.stride);
      gpu.check(gpu.runtime->multiply(gemm, blas));
    }
    if (linear.bias || linear.epilogue != Epilogue::none || row_scales != nullptr) {
      launch(call::Finish{target.out, row_scales, count, outputs, target});
    }
  }
  return true;
}

int Launcher::splits_of(const op::Attention& attention, int64_t tokens) const {
  const int64_t head_dim = attention.layout.head_dim;
  const int64_t query_rows = tokens * attention.queries.width / head_dim;
  const int64_t tiles =
      attention.layout.heads * ceil_div(query_rows / attention.layout.heads, gpu::kQueryTile);
  const int64_t pages = attention.ring_pages > 0
                            ? attention.ring_pages
                            : static_cast<int64_t>(regions.page_tables.bytes / sizeof(int32_t));
  const auto room = static_cast<int64_t>(regions.workspace.bytes / sizeof(float)) /
                    (query_rows * gpu::partial_floats(attention.layout.value_dim()));
  return as_int(std::max<int64_t>(
      1, std::min({gpu::kAttentionWarps / tiles, gpu::max_splits(pages * kPageTokens), room})));
}

void Launcher::operator()(const RotatedAttention& rotated) const {
  const op::Attention& attention = rotated.attention;
  const int64_t at_once = attention.tokens_at_once();
  if (rotated.queries && rotated.keys && sizes.tokens > at_once) {
    // RoPE cannot stay fused: the first slice's output may overwrite the later slices' inputs.
    (*this)(*rotated.queries);
    (*this)(*rotated.keys);
    return (*this)(RotatedAttention{.attention = attention});
  }
  for (int64_t first = 0; first < sizes.tokens; first += at_once) {
    const auto from_first = [&](const Operand& all) { return floats(all) + first * all.width; };
    const PagedCache cache{address(attention.cache), attention.layout,
                           address<TokenRecord>(regions.tokens) + first,
                           address<int32_t>(regions.page_tables), attention.ring_pages};
    const int count = as_int(std::min(at_once, sizes.tokens - first));
    call::Store store{cache, count, from_first(attention.keys), from_first(attention.values)};
    if (rotated.queries && rotated.keys) {
      store.keys = floats(rotated.keys->in);
      store.angles = angles_of(*rotated.keys);
      store.query_heads = as_int(attention.queries.width / attention.layout.head_dim);
      store.queries = floats(rotated.queries->in);
      store.rotated_queries = floats(attention.queries);
    }
    launch(store);
    launch(call::Attend{.cache = cache,
                        .rows = count,
                        .group = as_int(attention.queries.width / attention.keys.width),
                        .queries = from_first(attention.queries),
                        .window = as_int(std::min<int64_t>(attention.window, INT32_MAX)),
                        .scale = attention.scale,
                        .soft_cap = attention.soft_cap,
                        .sinks = packed(attention.sinks),
                        .splits = splits_of(attention, count),
                        .partials = address<float>(regions.workspace),
                        .out = from_first(attention.out)});
  }
}

}  // namespace shardfit::cuda
