// Small kernels: embedding lookup, norms, elementwise functions, and copies of rows and columns.

#include "device/cuda/plugin/activations.cuh"
#include "device/cuda/plugin/weights.cuh"
#include "device/held.h"

namespace shardfit::cuda {
namespace {

__global__ void embed_rows(const __grid_constant__ call::Embed embed) {
  const TokenRecord& token = embed.tokens[blockIdx.x];
  const int64_t entry = index_among(embed.held, embed.by_position ? token.position : token.id);
  const auto width = static_cast<int>(embed.table.matrix.columns);
  float* out = embed.out + int64_t{blockIdx.x} * width;
  if (entry < 0) {
    for_each_in_block(width, [&](int i) { out[i] = 0; });
    return;
  }
  const AnyRow row(embed.table, static_cast<int>(embed.gathered ? blockIdx.x : entry));
  const int32_t* order = embed.table.order;
  for_each_in_block(
      width, [&](int i) { out[order == nullptr ? i : order[i]] = row.load(i) * embed.scale; });
}

__global__ void reorder_rows(const __grid_constant__ call::Reorder reorder) {
  const auto row = static_cast<int>(blockIdx.x);
  const int slot = reorder.routes.slot(row);
  if (slot < 0) return;
  const int64_t width = reorder.weight.matrix.columns;
  const int32_t* order = in_slot(reorder.weight, reorder.weight.order, slot);
  const float* in = reorder.in + reorder.routes.input_row(row) * width;
  float* out = reorder.out + row * width;
  for_each_in_block(static_cast<int>(width), [&](int i) { out[i] = in[order[i]]; });
}

__global__ void norm_runs(const __grid_constant__ call::Norm norm) {
  const auto width = static_cast<int>(norm.weight.matrix.columns);
  const float* in = norm.in + int64_t{blockIdx.x} * width;
  float* out = norm.out + int64_t{blockIdx.x} * width;
  float mean = 0;
  if (norm.form.is_layer_norm) {
    for_each_in_block(width, [&](int i) { mean += in[i]; });
    mean = block_reduce(mean, Sum()) / width;
  }
  float squares = 0;
  for_each_in_block(width, [&](int i) { squares += (in[i] - mean) * (in[i] - mean); });
  const float scale = rsqrtf(block_reduce(squares, Sum()) / width + norm.form.epsilon);
  for_each_in_block(width, [&](int i) {
    const float gain = element(norm.weight, i) + (norm.form.unit_offset ? 1 : 0);
    const float bias = norm.bias.data == nullptr ? 0 : element(norm.bias, i);
    out[i] = (in[i] - mean) * scale * gain + bias;
  });
}

__global__ void activate_values(const __grid_constant__ call::Activate activate) {
  const UnaryOp& activation = activate.activation;
  for_each_item(activate.count, [&](int64_t i) {
    const float x = activate.in[i];
    activate.out[i] = activation.kind == UnaryOp::Kind::gelu    ? gelu(x)
                      : activation.kind == UnaryOp::Kind::scale ? activation.factor * x
                                                                : soft_capped(x, activation.factor);
  });
}

__global__ void select_rows(const __grid_constant__ call::Select select) {
  const float* in = select.in + int64_t{select.chosen[blockIdx.x]} * select.width;
  float* out = select.out + int64_t{blockIdx.x} * select.width;
  for_each_in_block(select.width, [&](int i) { out[i] = in[i]; });
}

// One row of logits is too long for one block.
__global__ void copy_columns(const __grid_constant__ call::Copy copy) {
  for_each_item(int64_t{copy.rows} * copy.width, [&](int64_t i) {
    const int64_t from = i % copy.width - copy.first_column + copy.columns.begin;
    copy.out[i] = copy.columns.contains(from) ? copy.in[i / copy.width * copy.in_width + from] : 0;
  });
}

}  // namespace

cudaError_t launch(const call::Embed& embed, cudaStream_t stream) {
  return start(embed_rows, grid_for_rows(embed.rows, embed.table.matrix.columns), stream, embed);
}

cudaError_t launch(const call::Norm& norm, cudaStream_t stream) {
  return start(norm_runs, grid_for_rows(norm.runs, norm.weight.matrix.columns), stream, norm);
}

cudaError_t launch(const call::Activate& activate, cudaStream_t stream) {
  return start(activate_values, grid_for_items(activate.count), stream, activate);
}

cudaError_t launch(const call::Reorder& reorder, cudaStream_t stream) {
  const Grid grid = grid_for_rows(reorder.rows, reorder.weight.matrix.columns);
  return start(reorder_rows, grid, stream, reorder);
}

cudaError_t launch(const call::Select& select, cudaStream_t stream) {
  return start(select_rows, grid_for_rows(select.rows, select.width), stream, select);
}

cudaError_t launch(const call::Copy& copy, cudaStream_t stream) {
  return start(copy_columns, grid_for_items(int64_t{copy.rows} * copy.width), stream, copy);
}

}  // namespace shardfit::cuda
