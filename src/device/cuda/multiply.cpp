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
                            weight.matrix.scaling.reordered});
    gpu.check(gpu.runtime->multiply_floats(gemm, blas));
    gemm.adds = true;
  }
}

}  // namespace shardfit::cuda
