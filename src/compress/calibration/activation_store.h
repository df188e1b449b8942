// Stores one activation for all calibration tokens, in memory or on disk.
#pragma once

#include <map>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "base/file.h"
#include "model/graph/graph.h"

namespace shardfit {

/// A float32 matrix [tokens, width] for this rank's tokens, in memory or in a temporary file.
class ActivationStore {
 public:
  ActivationStore(int64_t tokens, int64_t width, bool is_on_disk);

  int64_t tokens() const { return tokens_; }
  int64_t width() const { return width_; }

  // Both transfer whole rows, starting at token `first`. Threads may access disjoint rows at once.
  void write(int64_t first, std::span<const float> rows);
  void read(int64_t first, std::span<float> rows) const;
  /// Makes later reads divide each column by its divisor. The stored data does not change.
  void divide_by(std::span<const float> divisors);

 private:
  int64_t tokens_;
  int64_t width_;
  std::unique_ptr<float[]> memory_;
  std::optional<File> file_;
  std::vector<float> factors_;
};

using ActivationStores = std::map<ActivationId, ActivationStore>;

}  // namespace shardfit
