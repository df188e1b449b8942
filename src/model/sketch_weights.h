#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "checkpoint/roles.h"
#include "encoding/matrix.h"

namespace shardfit {

/// Stand-ins for some tensors, which take as many bytes as those do, whatever quantized them.
struct StandIns {
  struct Weight {
    std::string name;
    Role role = Role::other;
    Matrix matrix;
  };

  /// `hidden` settles the shape of packed codes, whose own says little.
  StandIns(const std::vector<TensorInfo>& tensors, std::string_view model_type, int64_t hidden);

  std::vector<Weight> matrices;
  /// One row for all else: norms, biases, scales and buffers. It may have no columns.
  Matrix rest;
};

}  // namespace shardfit
