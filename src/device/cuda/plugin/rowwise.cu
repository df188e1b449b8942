// Small kernels: embedding lookup, norms, elementwise functions, and copies of rows and columns.

#include "device/cuda/plugin/activations.cuh"
#include "device/cuda/plugin/weights.cuh"
#include "device/local_index.h"

namespace shardfit::cuda {
namespace {

__global__ void embed_rows(const __grid_constant__ call::Embed embed) {
  const TokenRecord& token = embed.tokens[blockIdx.x];
  const int64_t entry =
      local_index(embed.local_rows, embed.by_position ? token.position : token.id);
  const auto width = static_cast<int>(embed.embedding.matrix.columns);
  float* out = embed.out + int64_t{blockIdx.x} * width;
  if (entry < 0) {
    for_each_in_block(width, [&](int i) { out[i] = 0; });
    return;
  }
  const GenericRow row(embed.embedding, static_cast<int>(embed.gathered ? blockIdx.x : entry));
  const int32_t* permutation = embed.embedding.permutation;
  for_each_in_block(width, [&](int i) {
    out[permutation == nullptr ? i : permutation[i]] = row.load(i) * embed.scale;
  });
}

__global__ void permute_columns(const __grid_constant__ call::PermuteColumns permute) {
  const auto row = static_cast<int>(blockIdx.x);
  const int slot = permute.routes.slot(row);
  if (slot < 0) return;
  const int64_t width = permute.weight.matrix.columns;
  const int32_t* permutation = in_slot(permute.weight, permute.weight.permutation, slot);
  const float* in = permute.in + permute.routes.input_row(row) * width;
  float* out = permute.out + row * width;
  for_each_in_block(static_cast<int>(width), [&](int i) { out[i] = in[permutation[i]]; });
}

__global__ void norm_runs(const __grid_constant__ call::Norm norm) {
  const auto width = static_cast<int>(norm.weight.matrix.columns);
  const float* in = norm.in + int64_t{blockIdx.x} * width;
  float* out = norm.out + int64_t{blockIdx.x} * width;
  float mean = 0;
  if (norm.params.is_layer_norm) {
    for_each_in_block(width, [&](int i) { mean += in[i]; });
    mean = block_reduce(mean, Sum()) / width;
  }
  float squares = 0;
  for_each_in_block(width, [&](int i) { squares += (in[i] - mean) * (in[i] - mean); });
  const float scale = rsqrtf(block_reduce(squares, Sum()) / width + norm.params.epsilon);
  for_each_in_block(width, [&](int i) {
    const float gain = element(norm.weight, i) + (norm.params.unit_offset ? 1 : 0);
    const float bias = norm.bias.data == nullptr ? 0 : element(norm.bias, i);
    out[i] = (in[i] - mean) * scale * gain + bias;
  });
}

__global__ void unary_values(const __grid_constant__ call::Unary unary) {
  const UnaryOp& unary_op = unary.unary_op;
  for_each_item(unary.count, [&](int64_t i) {
    const float x = unary.in[i];
    unary.out[i] = unary_op.kind == UnaryOp::Kind::gelu    ? gelu(x)
                   : unary_op.kind == UnaryOp::Kind::scale ? unary_op.factor * x
                                                           : soft_capped(x, unary_op.factor);
  });
}

__global__ void gather_rows(const __grid_constant__ call::GatherRows gather) {
  const int64_t own = blockIdx.x;
  const int64_t indexed = gather.indices[own] / gather.outputs_per_input;
  const float* in = gather.in + (gather.scatter ? own : indexed) * gather.width;
  float* out = gather.out + (gather.scatter ? indexed : own) * gather.width;
  for_each_in_block(gather.width, [&](int i) { out[i] = in[i]; });
}

// One row of logits is too long for one block.
__global__ void copy_columns(const __grid_constant__ call::CopyColumns copy) {
  for_each_item(int64_t{copy.rows} * copy.width, [&](int64_t i) {
    const int64_t from = i % copy.width - copy.first_column + copy.columns.begin;
    copy.out[i] = copy.columns.contains(from) ? copy.in[i / copy.width * copy.in_width + from] : 0;
  });
}

}  // namespace

cudaError_t launch(const call::Embed& embed, cudaStream_t stream) {
  return start(embed_rows, grid_for_rows(embed.rows, embed.embedding.matrix.columns), stream,
               embed);
}

cudaError_t launch(const call::Norm& norm, cudaStream_t stream) {
  return start(norm_runs, grid_for_rows(norm.runs, norm.weight.matrix.columns), stream, norm);
}

cudaError_t launch(const call::Unary& unary, cudaStream_t stream) {
  return start(unary_values, grid_for_items(unary.count), stream, unary);
}

cudaError_t launch(const call::PermuteColumns& permute, cudaStream_t stream) {
  const Grid grid = grid_for_rows(permute.rows, permute.weight.matrix.columns);
  return start(permute_columns, grid, stream, permute);
}

cudaError_t launch(const call::GatherRows& gather, cudaStream_t stream) {
  return start(gather_rows, grid_for_rows(gather.rows, gather.width), stream, gather);
}

cudaError_t launch(const call::CopyColumns& copy, cudaStream_t stream) {
  return start(copy_columns, grid_for_items(int64_t{copy.rows} * copy.width), stream, copy);
}

}  // namespace shardfit::cuda
