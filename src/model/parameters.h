#pragma once

#include <string>
#include <unordered_set>
#include <vector>

#include "model/description.h"

namespace shardfit {

/// Turns a checkpoint's tensors into parameters. Tensor names are interpreted here and nowhere
/// else.
class ParameterBinder {
 public:
  explicit ParameterBinder(const Checkpoint& checkpoint) : checkpoint_(checkpoint) {}

  const TensorInfo* find(const std::string& name) const;
  Parameter bind(const std::string& name, std::vector<Dimension> dimensions);
  /// Marks a tensor as understood, though it is not needed.
  void skip(const TensorInfo& tensor) { used_.insert(&tensor); }
  /// A tensor left over would have changed the arithmetic.
  void check_all_used(const std::string& family) const;

 private:
  const Checkpoint& checkpoint_;
  std::unordered_set<const TensorInfo*> used_;
};

}  // namespace shardfit
