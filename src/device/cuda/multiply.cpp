// The `Launcher`'s batched f32 matmuls: the per-head matmul of MLA, and the GEMM of training.

#include <algorithm>

#include "base/error.h"
#include "device/cuda/launcher.h"

namespace shardfit::cuda {
namespace {

FloatGemm::Side side_of(const op::Strided& matrix) {
  return {address<float>(matrix.region), as_int(matrix.stride), matrix.batch_stride,
          matrix.transposed};
}

}  // namespace

// With many rows, this dequantizes as many heads as fit in the workspace and calls cuBLAS on them.
void Launcher::operator()(const op::HeadProduct& product) const {
  const PackedWeight weight{address(product.weight.region), product.weight.matrix};
  const PerHeadRows& form = product.form;
  const int64_t columns = weight.matrix.columns;
  const Region tile = aligned(regions.workspace);
  const int64_t spare_rows = tile.word_count() / columns - form.rows.size();
  if (rows(product.out) <= gpu::kMaxGemvRows || spare_rows < 0) {
    return launch(call::HeadProduct{floats(product.in), weight, form, rows(product.out),
                                    as_int(product.heads()), product.adds, floats(product.out)});
  }
  const int64_t at_once = form.period == 0 ? product.heads() : 1 + spare_rows / form.period;
  for (int64_t first = 0; first < product.heads(); first += at_once) {
    const int64_t heads = std::min(at_once, product.heads() - first);
    const Range decoded{form.of(first).begin, form.of(first + heads - 1).end};
    launch(call::DecodeTile{weight, as_int(decoded.begin), as_int(decoded.size()), Encoding::f32,
                            address(tile), weight.matrix.scaling.act_order});
    const auto heads_of = [&](const Operand& all, int64_t each) {
      return op::Strided{all.region.words_from(first * each), all.width, each};
    };
    (*this)(op::Multiply{heads_of(product.in, product.inputs()),
                         {tile, columns, form.period * columns, !form.transposed},
                         heads_of(product.out, product.outputs()),
                         rows(product.out),
                         product.outputs(),
                         product.inputs(),
                         product.adds,
                         heads});
  }
}

void Launcher::operator()(const op::Multiply& product) const {
  FloatGemm gemm{
      side_of(product.left),   side_of(product.right), side_of(product.out),  as_int(product.rows),
      as_int(product.columns), as_int(product.depth),  as_int(product.batch), product.adds,
      product.may_round};
  if (!product.weight) return gpu.check(gpu.runtime->multiply_floats(gemm, blas));

  const Weight& weight = *product.weight;
  gemm.right = {address<float>(weight.region), gemm.columns};
  if (weight.matrix.encoding == Encoding::f32)
    return gpu.check(gpu.runtime->multiply_floats(gemm, blas));

  const Region tile = aligned(regions.workspace);
  const int64_t tile_rows = tile.word_count() / product.columns;
  if (tile_rows == 0) fail("the plan's gpu_workspace_bytes is too small for training; plan again");
  gemm.right.data = address<float>(tile);
  for (int64_t first = 0; first < product.depth; first += tile_rows) {
    gemm.depth = as_int(std::min(tile_rows, product.depth - first));
    gemm.left.data = address<float>(product.left.region) + product.left.index(0, 0, first);
    launch(call::DecodeTile{{address(weight.region), weight.matrix},
                            as_int(first),
                            gemm.depth,
                            Encoding::f32,
                            address(tile),
                            weight.matrix.scaling.act_order});
    gpu.check(gpu.runtime->multiply_floats(gemm, blas));
    gemm.adds = true;
  }
}

}  // namespace shardfit::cuda
