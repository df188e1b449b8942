// The `Launcher`'s batched f32 matmuls: the per-head matmul of MLA, and the GEMM of training.

#include <algorithm>

#include "base/error.h"
#include "device/cuda/launcher.h"

namespace shardfit::cuda {
namespace {

BatchedGemm::MatrixRef matrix_ref(const op::StridedMatrix& matrix) {
  return {address<float>(matrix.region), as_int(matrix.stride), matrix.batch_stride,
          matrix.transposed};
}

}  // namespace

// With many rows, this dequantizes as many heads as fit in the workspace and calls cuBLAS on them.
void Launcher::operator()(const op::PerHeadMatmul& matmul) const {
  const PackedWeight weight{address(matmul.weight.region), matmul.weight.matrix};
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

void Launcher::operator()(const op::Gemm& matmul) const {
  BatchedGemm gemm{matrix_ref(matmul.left), matrix_ref(matmul.right), matrix_ref(matmul.out),
                   as_int(matmul.m),        as_int(matmul.n),         as_int(matmul.k),
                   as_int(matmul.batch),    matmul.accumulate,        matmul.quantize_activations};
  if (!matmul.weight) return gpu.check(gpu.runtime->batched_gemm(gemm, blas));

  const Weight& weight = *matmul.weight;
  gemm.right = {address<float>(weight.region), gemm.columns};
  if (weight.matrix.encoding == Encoding::f32)
    return gpu.check(gpu.runtime->batched_gemm(gemm, blas));

  const Region tile = aligned(regions.workspace);
  const int64_t tile_rows = tile.word_count() / matmul.n;
  if (tile_rows == 0) fail("the plan's gpu_workspace_bytes is too small for training; plan again");
  gemm.right.data = address<float>(tile);
  for (int64_t first = 0; first < matmul.k; first += tile_rows) {
    gemm.k = as_int(std::min(tile_rows, matmul.k - first));
    gemm.left.data = address<float>(matmul.left.region) + matmul.left.index(0, 0, first);
    launch(call::DecodeTile{{address(weight.region), weight.matrix},
                            as_int(first),
                            gemm.k,
                            Encoding::f32,
                            address(tile),
                            weight.matrix.scaling.act_order});
    gpu.check(gpu.runtime->batched_gemm(gemm, blas));
    gemm.accumulate = true;
  }
}

}  // namespace shardfit::cuda
