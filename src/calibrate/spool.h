#pragma once

#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "base/file.h"

namespace shardfit {

/// A row of floats for each of a rank's tokens, in memory or in a temporary file.
class Spool {
 public:
  Spool(int64_t tokens, int64_t width, bool is_on_disk);

  int64_t tokens() const { return tokens_; }
  int64_t width() const { return width_; }

  // Both take whole rows, from the token `first` on. Threads may take different ones at once.
  void write(int64_t first, std::span<const float> rows);
  void read(int64_t first, std::span<float> rows) const;
  /// From now on each column reads as that much smaller.
  void divide_by(std::span<const float> divisors);

 private:
  int64_t tokens_;
  int64_t width_;
  std::unique_ptr<float[]> memory_;
  std::optional<File> file_;
  std::vector<float> factors_;
};

}  // namespace shardfit
