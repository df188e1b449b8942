// The host function that launches each kernel. The .cu files define them.

#pragma once

#include <cuda_runtime.h>

#include "device/cuda/calls.h"

namespace shardfit::cuda {

cudaError_t launch(const call::Embed& embed, cudaStream_t stream);
cudaError_t launch(const call::Norm& norm, cudaStream_t stream);
cudaError_t launch(const call::Rope& rope, cudaStream_t stream);
cudaError_t launch(const call::Round& round, cudaStream_t stream);
cudaError_t launch(const call::Reorder& reorder, cudaStream_t stream);
cudaError_t launch(const call::Select& select, cudaStream_t stream);
cudaError_t launch(const call::Copy& copy, cudaStream_t stream);
cudaError_t launch(const call::Activate& activate, cudaStream_t stream);
cudaError_t launch(const call::Route& route, cudaStream_t stream);
cudaError_t launch(const call::SortRows& sort, cudaStream_t stream);
cudaError_t launch(const call::Gate& gate, cudaStream_t stream);
cudaError_t launch(const call::Mix& mix, cudaStream_t stream);
cudaError_t launch(const call::Finish& finish, cudaStream_t stream);
cudaError_t launch(const call::Product& product, cudaStream_t stream);
cudaError_t launch(const call::Narrow& narrow, cudaStream_t stream);
cudaError_t launch(const call::DecodeTile& tile, cudaStream_t stream);
cudaError_t launch(const call::Store& store, cudaStream_t stream);
cudaError_t launch(const call::Attend& attend, cudaStream_t stream);
cudaError_t launch(const call::Convolve& convolution, cudaStream_t stream);
cudaError_t launch(const call::Delta& delta, cudaStream_t stream);
cudaError_t launch(const call::HeadProduct& product, cudaStream_t stream);
cudaError_t launch(const call::Sample& sample, cudaStream_t stream);
cudaError_t launch(const call::Scan& scan, cudaStream_t stream);
cudaError_t launch(const call::Checksum& checksum, cudaStream_t stream);
cudaError_t launch(const rule::Any& any, cudaStream_t stream);

}  // namespace shardfit::cuda
