#include "device/cuda/launcher.h"

#include <algorithm>

#include "base/error.h"
#include "quant/gpu_workspace.h"

namespace shardfit::cuda {
namespace {

constexpr int64_t kBlasTileRows = 64;  // Multiples of this get cuBLAS's fastest kernels.

call::MatmulOutput output_of(const op::Linear& linear, int64_t first_row) {
  const int64_t start = first_row * linear.out.width + linear.first_column;
  return {packed(linear.bias), linear.epilogue,
          linear.epilogue == Epilogue::none ? nullptr : floats(linear.other) + start,
          floats(linear.out) + start, linear.out.width};
}

call::RopeAngles angles_of(const op::Rope& rope) {
  return {address<float>(rope.cos_sin), as_int(rope.rotary_dim)};
}

/// Has a call operator for each kind of fused op.
struct OpLauncher : Launcher {
  void operator()(const op::Embedding& embed) const {
    launch(call::Embed{packed(embed.weight), address<TokenRecord>(regions.tokens), embed.local_rows,
                       embed.gathered, embed.by_position, embed.scale, rows(embed.out),
                       floats(embed.out)});
  }

  void operator()(const op::Norm& norm) const {
    const int runs = as_int(rows(norm.out) * norm.out.width / norm.weight.matrix.columns);
    launch(call::Norm{floats(norm.in), runs, packed(norm.weight), packed(norm.bias), norm.params,
                      floats(norm.out)});
  }

  void operator()(const op::Rope& rope) const {
    launch(call::Rope{floats(rope.in), angles_of(rope), rows(rope.out), as_int(rope.out.width),
                      as_int(rope.head_dim), floats(rope.out)});
  }

  void operator()(const op::CausalConv1d& convolution) const {
    const int64_t each = (convolution.kernel_size() - 1) * convolution.in.width;
    launch(call::CausalConv1d{floats(convolution.in), packed(convolution.weight),
                              address<TokenRecord>(regions.tokens), rows(convolution.out),
                              as_int(convolution.conv_state.word_count() / each),
                              address<float>(convolution.conv_state), floats(convolution.out)});
  }

  void operator()(const op::GatedDeltaNet& delta) const {
    launch(call::GatedDeltaNet{
        floats(delta.queries), floats(delta.keys), floats(delta.values), floats(delta.dt),
        floats(delta.beta), packed(delta.a_log), packed(delta.dt_bias), delta.heads,
        address<TokenRecord>(regions.tokens), rows(delta.out), as_int(delta.sequences()),
        address<float>(delta.states), floats(delta.out)});
  }

  void operator()(const op::Rowwise& each) const { launch(each.for_rows(rows(each.out))); }
  void operator()(const rowwise::Any& rowwise_op) const { launch(rowwise_op); }
  void operator()(const op::MoeFfn& moe) const { launch_moe(*this, moe); }

  void operator()(const op::Unary& unary) const {
    launch(call::Unary{floats(unary.in), rows(unary.out) * unary.out.width, unary.function,
                       floats(unary.out)});
  }

  void operator()(const op::Route& route) const {
    launch(call::Route{floats(route.in), rows(route.out), as_int(route.in.width), route.routing,
                       address<RoutedExpert>(route.out.region)});
  }

  void operator()(const op::MoeCombine& moe_combine) const {
    launch(call::MoeCombine{floats(moe_combine.in),
                            address<RoutedExpert>(moe_combine.routed.region), rows(moe_combine.out),
                            as_int(moe_combine.in.width / moe_combine.out.width),
                            as_int(moe_combine.out.width), floats(moe_combine.out)});
  }

  void operator()(const op::Binary& combine) const {
    launch(call::ApplyEpilogue{
        floats(combine.in),
        nullptr,
        rows(combine.out),
        as_int(combine.out.width),
        {{}, combine.epilogue, floats(combine.other), floats(combine.out), combine.out.width}});
  }

  void operator()(const op::GatherRows& gather) const {
    launch(call::GatherRows{floats(gather.in), address<int32_t>(regions.outputs), 1, false,
                            rows(gather.out), as_int(gather.out.width), floats(gather.out)});
  }

  void operator()(const op::CopyColumns& copy) const {
    launch(call::CopyColumns{floats(copy.in), as_int(copy.in.width), copy.columns,
                             as_int(copy.first_column), rows(copy.out), as_int(copy.out.width),
                             floats(copy.out)});
  }

  void operator()(const op::FakeQuant& fake_quant) const {
    launch(call::FakeQuant{
        floats(fake_quant.in), rows(fake_quant.out), as_int(fake_quant.out.width),
        fake_quant.params, packed(fake_quant.scale), packed(fake_quant.zero_point),
        address<TokenRecord>(regions.tokens),
        fake_quant.in.rows == RowKind::tokens ? nullptr : address<int32_t>(regions.outputs),
        floats(fake_quant.out)});
  }

  void operator()(const FusedLinears& fused) const {
    const op::Linear& first = fused.linears.front();
    const float* in = floats(first.in) + sizes.first_input_row(first) * first.in.width;
    const Region workspace = aligned(regions.workspace);
    const uint64_t permute_bytes = gpu::permuted_bytes(rows(first.out), first.weight.matrix);
    if (permute_bytes > workspace.bytes) {
      fail("the plan's gpu_workspace_bytes is too small for weights with a g_idx; plan again");
    }
    if (permute_bytes > 0) {
      launch(call::PermuteColumns{in, packed(first.weight), rows(first.out),
                                  address<float>(workspace)});
      in = address<float>(workspace);
    }
    if (rows(first.out) <= gpu::kMaxGemvRows ||
        !try_cublas(fused, in, workspace.part(permute_bytes, workspace.bytes - permute_bytes))) {
      launch_gemv(fused, fused.norm ? floats(fused.norm->in) : in);
    }
  }

  // The columns of `in` are already in the order in which the weights store theirs.
  void launch_gemv(const FusedLinears& fused, const float* in) const {
    const op::Linear& first = fused.linears.front();
    for (int64_t row = 0; row < rows(first.out); row += gpu::kMaxGemvRows) {
      call::Gemv gemv{.in = in + row * first.in.width,
                      .rows = as_int(std::min(gpu::kMaxGemvRows, rows(first.out) - row)),
                      .norm = fused.norm ? packed(fused.norm->weight) : PackedWeight(),
                      .params = fused.norm ? fused.norm->params : NormParams(),
                      .gate = fused.gated ? fused.linears.back().epilogue : Epilogue::none};
      for (const op::Linear& linear : fused.linears) {
        gemv.parts[gemv.part_count++] = {packed(linear.weight), output_of(linear, row)};
      }
      launch(gemv);
    }
  }

  // Returns false, with nothing queued, if the workspace is too small.
  bool try_cublas(const FusedLinears& fused, const float* in, const Region& workspace) const {
    const op::Linear& first = fused.linears.front();
    const Matrix& stored = first.weight.matrix;
    const Matrix one_row{gpu::gemm_encoding(stored.encoding, first.quantize_activations), 1,
                         stored.columns};
    const bool downcasts = one_row.encoding != Encoding::f32;
    const bool decodes = one_row.encoding != stored.encoding;
    const int count = rows(first.out);
    const int columns = as_int(stored.columns);
    const uint64_t input_bytes = downcasts ? gpu::downcast_bytes(count, columns) : 0;
    if (input_bytes + (decodes ? one_row.bytes() : 0) > workspace.bytes) return false;

    if (fused.norm) (*this)(*fused.norm);
    LinearGemm gemm{one_row.encoding, first.quantize_activations, in, nullptr, count, 0, columns};
    float* row_scales = nullptr;
    if (downcasts) {
      if (one_row.encoding == Encoding::f16) {
        row_scales = address<float>(workspace.part(input_bytes, 0)) - count;
      }
      launch(call::Downcast{in, count, columns, one_row.encoding, address<uint16_t>(workspace),
                            row_scales});
      gemm.in = address(workspace);
    }

    std::byte* tile = address(workspace) + input_bytes;
    auto tile_rows = static_cast<int64_t>((workspace.bytes - input_bytes) / one_row.bytes());
    if (tile_rows > kBlasTileRows) tile_rows -= tile_rows % kBlasTileRows;
    for (const op::Linear& linear : fused.linears) {
      const int outputs = as_int(linear.weight.matrix.rows);
      const call::MatmulOutput target = output_of(linear, 0);
      for (int row = 0; row < outputs; row += gemm.outputs) {
        gemm.outputs = decodes ? as_int(std::min<int64_t>(tile_rows, outputs - row)) : outputs;
        if (decodes) {
          launch(
              call::DecodeTile{packed(linear.weight), row, gemm.outputs, one_row.encoding, tile});
        }
        gemm.weights = decodes ? tile : address(linear.weight.region);
        gemm.out = target.out + row;
        gemm.stride = as_int(target.stride);
        gpu.check(gpu.runtime->linear_gemm(gemm, blas));
      }
      if (linear.bias || linear.epilogue != Epilogue::none || row_scales != nullptr) {
        launch(call::ApplyEpilogue{target.out, row_scales, count, outputs, target});
      }
    }
    return true;
  }

  int splits_of(const op::Attention& attention, int64_t tokens) const {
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

  void operator()(const FusedAttention& fused) const {
    const op::Attention& attention = fused.attention;
    const int64_t at_once = attention.max_slice_tokens();
    if (fused.queries && fused.keys && sizes.tokens > at_once) {
      // RoPE cannot stay fused: the first slice's output may overwrite the later slices' inputs.
      (*this)(*fused.queries);
      (*this)(*fused.keys);
      return (*this)(FusedAttention{.attention = attention});
    }
    for (int64_t first = 0; first < sizes.tokens; first += at_once) {
      const auto from_first = [&](const Operand& all) { return floats(all) + first * all.width; };
      const PagedCache cache{address(attention.cache), attention.layout,
                             address<TokenRecord>(regions.tokens) + first,
                             address<int32_t>(regions.page_tables), attention.ring_pages};
      const int count = as_int(std::min(at_once, sizes.tokens - first));
      call::StoreKv store{cache, count, from_first(attention.keys), from_first(attention.values)};
      if (fused.queries && fused.keys) {
        store.keys = floats(fused.keys->in);
        store.angles = angles_of(*fused.keys);
        store.query_heads = as_int(attention.queries.width / attention.layout.head_dim);
        store.queries = floats(fused.queries->in);
        store.rotated_queries = floats(attention.queries);
      }
      launch(store);
      launch(call::PagedAttention{.cache = cache,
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

  // With many rows, this dequantizes as many heads as fit in the workspace for each cuBLAS call.
  void operator()(const op::PerHeadMatmul& matmul) const {
    const PackedWeight weight = packed(matmul.weight);
    const PerHeadRows& head_rows = matmul.head_rows;
    const int64_t columns = weight.matrix.columns;
    const Region tile = aligned(regions.workspace);
    const int64_t spare_rows = tile.word_count() / columns - head_rows.rows.size();
    if (rows(matmul.out) <= gpu::kMaxGemvRows || spare_rows < 0) {
      return launch(call::PerHeadMatmul{floats(matmul.in), weight, head_rows, rows(matmul.out),
                                        as_int(matmul.heads()), matmul.accumulate,
                                        floats(matmul.out)});
    }
    const int64_t at_once =
        head_rows.period == 0 ? matmul.heads() : 1 + spare_rows / head_rows.period;
    for (int64_t first = 0; first < matmul.heads(); first += at_once) {
      const int64_t heads = std::min(at_once, matmul.heads() - first);
      const Range decoded{head_rows.of(first).begin, head_rows.of(first + heads - 1).end};
      launch(call::DecodeTile{weight, as_int(decoded.begin), as_int(decoded.size()), Encoding::f32,
                              address(tile), weight.matrix.scaling.act_order});
      const auto heads_of = [&](const Operand& all, int64_t each) {
        return op::StridedMatrix{all.region.words_from(first * each), all.width, each};
      };
      (*this)(op::Gemm{heads_of(matmul.in, matmul.inputs()),
                       {tile, columns, head_rows.period * columns, !head_rows.transposed},
                       heads_of(matmul.out, matmul.outputs()),
                       rows(matmul.out),
                       matmul.outputs(),
                       matmul.inputs(),
                       matmul.accumulate,
                       heads});
    }
  }

  void operator()(op::Gemm gemm) const {
    if (!gemm.weight) return gpu.check(gpu.runtime->batched_gemm(gemm, blas));
    const Weight& weight = *gemm.weight;
    gemm.right = {weight.region, gemm.n};
    if (weight.matrix.encoding == Encoding::f32)
      return gpu.check(gpu.runtime->batched_gemm(gemm, blas));

    const Region tile = aligned(regions.workspace);
    gemm.right.region = tile;
    const int64_t tile_rows = tile.word_count() / gemm.n;
    if (tile_rows == 0)
      fail("the plan's gpu_workspace_bytes is too small for training; plan again");
    const op::StridedMatrix left = gemm.left;
    for (int64_t first = 0, k = gemm.k; first < k; first += tile_rows) {
      gemm.k = std::min(tile_rows, k - first);
      gemm.left.region = left.region.words_from(left.index(0, 0, first));
      launch(call::DecodeTile{packed(weight), as_int(first), as_int(gemm.k), Encoding::f32,
                              address(tile), weight.matrix.scaling.act_order});
      gpu.check(gpu.runtime->batched_gemm(gemm, blas));
      gemm.accumulate = true;
    }
  }
};

}  // namespace

Region aligned(const Region& workspace) {
  const auto start = reinterpret_cast<uintptr_t>(address(workspace));
  const uint64_t skipped = std::min(round_up(start, gpu::kArrayAlignment) - start, workspace.bytes);
  return workspace.part(skipped, workspace.bytes - skipped);
}

void Launcher::launch_all(const std::vector<FusedOp>& fused_ops) const {
  for (const FusedOp& fused : fused_ops) std::visit(OpLauncher{*this}, fused);
}

}  // namespace shardfit::cuda
