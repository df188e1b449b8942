// The host function that launches each kernel. The .cu files define them.

#pragma once

#include <cuda_runtime.h>

#include "device/cuda/calls.h"

namespace shardfit::cuda {

cudaError_t launch(const call::Embed& embed, cudaStream_t stream);
cudaError_t launch(const call::Norm& norm, cudaStream_t stream);
cudaError_t launch(const call::Rope& rope, cudaStream_t stream);
cudaError_t launch(const call::FakeQuant& fake_quant, cudaStream_t stream);
cudaError_t launch(const call::PermuteColumns& permute, cudaStream_t stream);
cudaError_t launch(const call::GatherRows& gather, cudaStream_t stream);
cudaError_t launch(const call::CopyColumns& copy, cudaStream_t stream);
cudaError_t launch(const call::Unary& unary, cudaStream_t stream);
cudaError_t launch(const call::Route& route, cudaStream_t stream);
cudaError_t launch(const call::Glu& gate, cudaStream_t stream);
cudaError_t launch(const call::MoeCombine& moe_combine, cudaStream_t stream);
cudaError_t launch(const call::ApplyEpilogue& epilogue, cudaStream_t stream);
cudaError_t launch(const call::Gemv& gemv, cudaStream_t stream);
cudaError_t launch(const call::Downcast& downcast, cudaStream_t stream);
cudaError_t launch(const call::DecodeTile& tile, cudaStream_t stream);
cudaError_t launch(const call::StoreKv& store, cudaStream_t stream);
cudaError_t launch(const call::PagedAttention& attention, cudaStream_t stream);
cudaError_t launch(const call::CausalConv1d& convolution, cudaStream_t stream);
cudaError_t launch(const call::GatedDeltaNet& delta, cudaStream_t stream);
cudaError_t launch(const call::PerHeadMatmul& matmul, cudaStream_t stream);
cudaError_t launch(const call::Sample& sample, cudaStream_t stream);
cudaError_t launch(const call::Scan& scan, cudaStream_t stream);
cudaError_t launch(const call::Checksum& checksum, cudaStream_t stream);
cudaError_t launch(const rowwise::Any& rowwise_op, cudaStream_t stream);

}  // namespace shardfit::cuda
