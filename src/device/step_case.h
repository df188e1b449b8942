#pragma once

#include <functional>
#include <random>
#include <vector>

#include "device/device.h"

namespace shardfit {

/// Builds operations on seeded random data, to compare a device with `reference`. Kernels must pass
/// a few such cases before they are used, and the tests run many.
class StepCase {
 public:
  /// One sequence's part of the call: `tokens` new ones after `cached` earlier ones.
  struct Run {
    int64_t cached = 0;
    int64_t tokens = 1;
  };
  struct Setup {
    std::vector<Run> runs;
    uint64_t workspace_bytes = 0;
    std::function<void(StepCase&)> add_operations;
    /// Gives each array an allocation of its own, so that a memory checker sees past its end.
    bool apart = false;
  };

  /// The device's largest error, relative to 1 + the size of the right value. It is infinite for a
  /// NaN, and for a write anywhere but in the outputs, the cache and the workspace. What a product
  /// with quantized weights loses by rounding its input to 8 bits, where it may, does not count.
  static double error_on(Device& device, const Setup& setup);

  void embed(Encoding encoding, int64_t width, bool gathered);
  /// The table's number of rows is ignored.
  void embed(Matrix table, bool gathered);
  void norm(Encoding encoding, int64_t width, int64_t runs_in_row);
  void linear(const Matrix& matrix, Epilogue epilogue, bool bias, Rows rows = Rows::tokens,
              bool may_round = false);
  void round(const InputRounding& rounding, int64_t width);
  void rope(int64_t head_dim, int64_t heads);
  void attention(const KvLayout& layout, int64_t group, int64_t window, bool rotated = false);
  void combine(Epilogue epilogue, int64_t width);
  void select(int64_t width);
  /// A norm, and two products of it, the second gated by the first if `gated`. Devices may fuse
  /// these.
  void normed_products(const Matrix& matrix, bool gated, bool may_round);

 private:
  /// Says where the device will hold some bytes of the image.
  using Placer = std::function<Region(uint64_t offset, uint64_t bytes)>;

  StepCase(const Setup& setup, Placer place);

  Region reserve(uint64_t bytes);
  template <typename T>
  Region add(const std::vector<T>& values);
  std::vector<float> random_floats(int64_t count, float spread);
  Operand input(Rows rows, int64_t width);
  Operand output(Rows rows, int64_t width);
  Operand temporary(int64_t width);
  Weight weight(const Matrix& matrix, float spread);
  std::vector<float> rounding_allowances() const;
  double compare(std::vector<std::byte> expected, const std::vector<std::byte>& found) const;

  Placer place_;
  std::vector<std::pair<uint64_t, Region>> arrays_;  // With their offsets in the image.
  std::vector<std::byte> image_;                     // What memory holds before the operations run.
  std::vector<Run> runs_;
  std::vector<int32_t> pages_;
  Launch launch_;
  CallRegions regions_;
  std::vector<Op> ops_;
  std::vector<Region> outputs_;
  std::vector<Region> unchecked_;
  std::minstd_rand random_;
};

}  // namespace shardfit
