#pragma once

#include <cstdint>
#include <vector>

#include "model/description.h"

namespace shardfit {

/// For each value, the last step that reads it, or else the one that assigns it. What the head
/// reads has none, since that runs again for every window of logits.
std::vector<const Step*> last_uses(const Description& model);

/// Gives each value the lowest offset at which it overlaps none that is live.
class FirstFit {
 public:
  explicit FirstFit(const std::vector<uint64_t>& bytes) : bytes_(bytes), offsets_(bytes.size()) {}

  void place(ValueId value);
  void release(ValueId value) { std::erase(live_, value); }
  const std::vector<uint64_t>& offsets() const { return offsets_; }

 private:
  const std::vector<uint64_t>& bytes_;
  std::vector<uint64_t> offsets_;
  std::vector<ValueId> live_;  // In the order of their offsets.
};

/// Offsets at which values of the given sizes never overlap while both are live.
std::vector<uint64_t> assign_offsets(const Description& model, const std::vector<uint64_t>& bytes);

}  // namespace shardfit
