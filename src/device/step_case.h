#pragma once

#include <functional>
#include <random>
#include <vector>

#include "device/device.h"

namespace shardfit {

/// What only some families' attention has.
struct AttentionExtras {
  int32_t ring_pages = 0;
  float soft_cap = 0;
  bool sinks = false;
  int64_t unrotated = 0;  ///< Elements at the end of each head, where heads are rotated.
};

struct ExpertsCase {
  enum class Slots {
    own,       ///< There is no table.
    shuffled,  ///< And every third expert has none.
    one,       ///< Only the first expert chosen has one, as when it has just been read.
  };

  Matrix gate;          ///< Of one expert, and not interleaved. The other two are encoded like it.
  int64_t experts = 5;  ///< No token chooses the last, unless it must choose all.
  int64_t chosen = 2;
  int64_t elsewhere = 0;  ///< Experts of other ranks. With any, a token may choose any expert.
  bool interleaved = false;
  std::optional<Encoding> up_encoding;  ///< If it is not the gate's.
  bool biases = false;
  Gating gating;
  std::optional<InputRounding> rounding;
  bool may_round = false;
  Slots slots = Slots::own;
  bool crowded = false;  ///< Every token chooses expert 1.
  Rows rows = Rows::tokens;

  ExpertShape shape() const;
};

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

  static constexpr NormForm kRmsNorm{.epsilon = 1e-2F};

  /// The device's largest error, relative to 1 + the size of the right value. It is infinite for a
  /// NaN, and for a write anywhere but in the outputs, the cache and the workspace. What
  /// `allow_for_rounding` allows does not count.
  static double error_on(Device& device, const Setup& setup);

  void embed(Encoding encoding, int64_t width, bool gathered);
  /// The table's number of rows is ignored. Ids are below `kTableRows`.
  void embed(Matrix table, bool gathered, bool by_position = false, float scale = 1,
             Range held = {0, INT32_MAX});
  void norm(Encoding encoding, int64_t width, int64_t runs_in_row, const NormForm& form = kRmsNorm,
            bool bias = false);
  void linear(const Matrix& matrix, Epilogue epilogue, bool bias, Rows rows = Rows::tokens,
              bool may_round = false);
  void round(const InputRounding& rounding, int64_t width);
  void rope(int64_t head_dim, int64_t heads, int64_t unrotated = 0);
  void attention(const KvLayout& layout, int64_t group, int64_t window, bool rotated = false,
                 const AttentionExtras& extras = {});
  /// The weight's number of rows is ignored.
  void head_product(Matrix matrix, int64_t heads, const HeadRows& form, bool adds = false,
                    Rows rows = Rows::tokens);
  void convolve(Encoding encoding, int64_t width, int64_t taps);
  void delta(const DeltaHeads& heads);
  /// Every rule of a forward pass, on rows of `runs` runs of an even `width`.
  void forward_rules(int64_t width, int64_t runs, Rows rows = Rows::tokens);
  void activate(const Activation& activation, int64_t width, Rows rows = Rows::tokens);
  /// Every second row is full of ties, and every third has a score that is not finite.
  void route(int64_t experts, const Routing& routing, Rows rows = Rows::tokens);
  void experts(const ExpertsCase& given);
  void mix(int64_t width, int64_t chosen, Rows rows = Rows::tokens);
  /// The runs of the choices that are elsewhere hold NaN.
  void mix(const ExpertsCase& given);
  void combine(Epilogue epilogue, int64_t width);
  void select(int64_t width);
  void copy(int64_t in_width, Range columns, int64_t out_width, int64_t first_column,
            Rows rows = Rows::tokens);
  /// A product of some columns of a norm, padded with zeros: each step needs all of the one before.
  void product_between_copies(const Matrix& matrix);
  /// A norm, and two products of it, the second gated by the first if `gated`. Devices may fuse
  /// these.
  void normed_products(const Matrix& matrix, bool gated, bool may_round,
                       const NormForm& form = kRmsNorm, bool norm_bias = false,
                       Epilogue gate = Epilogue::silu_gate);
  /// It gives the product random sides of its shape, and keeps only which of them are transposed.
  void multiply(op::Multiply product);
  /// Every rule of training that takes an array of any length, and every other one.
  void flat_rules(int64_t count);
  void row_rules(int64_t width);
  /// After the operations: makes this a call in which no logits are wanted.
  void want_no_outputs();

 private:
  /// Says where the device will hold some bytes of the image.
  using Placer = std::function<Region(uint64_t offset, uint64_t bytes)>;

  static constexpr int64_t kTableRows = 11;
  static constexpr std::byte kNanByte{0xff};

  StepCase(const Setup& setup, Placer place);

  Region reserve(uint64_t bytes);
  template <typename T>
  Region add(const std::vector<T>& values) {
    return add_bytes(std::as_bytes(std::span(values)));
  }
  Region add_bytes(std::span<const std::byte> bytes);
  std::vector<float> random_floats(int64_t count, float spread);
  Operand input(Rows rows, int64_t width);
  Operand output(Rows rows, int64_t width);
  /// An array that is read, written or both.
  Region changing(int64_t count, float spread = 2);
  op::Strided strided(int64_t rows, int64_t columns, int64_t batch, bool transposed);
  Operand temporary(int64_t width);
  Weight weight(const Matrix& matrix, float spread);
  op::Norm norm_of(const Operand& in, const Matrix& matrix, const NormForm& form, bool bias);
  Region filled_cache(const op::Attention& attention);
  Stack stack(const Matrix& matrix, int64_t slots,
              const std::function<std::vector<std::byte>()>& make);
  op::Experts::Projection projection(const Matrix& matrix, const ExpertsCase& given, int64_t slots);
  rule::Reweigh reweighing(int64_t experts, Rows rows, bool by_scores);
  std::vector<Choice> random_choices(const ExpertsCase& given);
  std::vector<float> rounding_allowances() const;
  double compare(std::vector<std::byte> expected, std::vector<std::byte> found) const;

  Placer place_;
  std::vector<std::pair<uint64_t, Region>> arrays_;  // With their offsets in the image.
  std::vector<std::byte> image_;                     // What memory holds before the operations run.
  std::vector<Run> runs_;
  std::vector<TokenRecord> tokens_;
  std::vector<TokenRecord> first_tokens_;  // Of each run.
  std::vector<int32_t> pages_;
  Launch launch_;
  CallRegions regions_;
  std::vector<Op> ops_;
  std::vector<Region> outputs_;
  std::vector<Region> unchecked_;
  std::minstd_rand random_;
};

}  // namespace shardfit
