// Finds the lifetime of each activation, and assigns offsets so that activations reuse memory.
#pragma once

#include <cstdint>
#include <vector>

#include "model/graph/graph.h"

namespace shardfit {

/// Returns the last node that reads each activation, or its producer if no node reads it. The
/// inputs of the LM head get null, because the LM head runs again for each slice of the tokens.
std::vector<const Node*> last_uses(const Graph& model);

/// Gives each activation the lowest offset at which it overlaps no live activation.
class FirstFit {
 public:
  explicit FirstFit(const std::vector<uint64_t>& bytes) : bytes_(bytes), offsets_(bytes.size()) {}

  void place(ActivationId activation);
  void release(ActivationId activation) { std::erase(live_, activation); }
  const std::vector<uint64_t>& offsets() const { return offsets_; }

 private:
  const std::vector<uint64_t>& bytes_;
  std::vector<uint64_t> offsets_;
  std::vector<ActivationId> live_;  // Sorted by offset.
};

/// Returns an offset for each activation, so that no two live activations overlap. `bytes` has each
/// activation's size.
std::vector<uint64_t> assign_offsets(const Graph& model, const std::vector<uint64_t>& bytes);

}  // namespace shardfit
