// Placeholder weights for the generic graph.

#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "checkpoint/tensor_roles.h"
#include "quant/matrix.h"

namespace shardfit {

/// Matrices that take as many bytes as a set of tensors, whichever format those are quantized in.
struct PlaceholderWeights {
  struct Weight {
    std::string name;
    TensorRole role = TensorRole::other_parameter;
    Matrix matrix;
  };

  /// `hidden` determines the shape of packed weights, since their stored shape says little.
  PlaceholderWeights(const std::vector<TensorInfo>& tensors, std::string_view model_type,
                     int64_t hidden);

  std::vector<Weight> matrices;
  /// One row that covers all other bytes: norms, biases, scales and buffers. It may be empty.
  Matrix rest;
};

}  // namespace shardfit
