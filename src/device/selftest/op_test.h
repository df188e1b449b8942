// Op tests, which run ops on a device and compare the results with `reference`. The load-time
// self-tests and the unit tests both use them.
#pragma once

#include <algorithm>
#include <functional>
#include <random>
#include <vector>

#include "device/device.h"
#include "device/selftest/random_weight.h"

namespace shardfit {

/// Attention features that only some model families use.
struct AttentionExtras {
  int32_t ring_pages = 0;
  float soft_cap = 0;
  bool sinks = false;
  int64_t unrotated = 0;  ///< Number of elements at the end of each head that RoPE leaves alone.
  bool quantize_activations = false;
};

struct MoeTestConfig {
  enum class Slots {
    identity,  ///< There is no slot table.
    shuffled,  ///< Slots are shuffled, and every third expert has none.
    one,       ///< Only the first routed expert has a slot, as when it has just been streamed in.
  };

  /// The gate projection of one expert, before interleaving. Up and down have the same encoding.
  Matrix gate;
  int64_t num_experts = 5;  ///< No token routes to the last expert, unless `top_k` needs them all.
  int64_t top_k = 2;
  /// Number of experts on other ranks. If nonzero, tokens may route to any expert.
  int64_t remote_experts = 0;
  bool interleaved = false;
  std::optional<Encoding> up_encoding;  ///< Set if it differs from the gate's encoding.
  bool biases = false;
  GluParams gating;
  std::optional<ActivationQuant> input_quant;
  bool quantize_activations = false;
  Slots slots = Slots::identity;
  bool hot_expert = false;  ///< Every token routes to expert 1.
  RowKind rows = RowKind::tokens;

  MoeShape shape() const;
};

/// Builds ops on seeded random data, to compare a device with `reference`. Kernels must pass a few
/// such cases at load time before they are used. The unit tests run many more.
class OpTest {
 public:
  /// One sequence in the forward call. It has `cached` earlier tokens and `tokens` new ones.
  struct SequenceSpan {
    int64_t cached = 0;
    int64_t tokens = 1;
  };
  struct Setup {
    std::vector<SequenceSpan> sequences;
    uint64_t workspace_bytes = 0;
    std::function<void(OpTest&)> add_operations;
    /// Gives each array its own allocation, so that a memory checker catches overruns.
    bool separate_buffers = false;
  };

  static constexpr NormParams kRmsNorm{.epsilon = 1e-2F};

  /// Returns the device's largest error, relative to 1 + |expected value|. Any tolerance for
  /// quantized activations is subtracted first. The error is infinite for a NaN, and for any write
  /// outside the outputs, the KV cache and the workspace.
  static double error_on(Device& device, const Setup& setup);

  /// The number of rows in `embedding` is ignored. Token ids are below `kVocabSize`.
  void embed(Matrix embedding, bool gathered, bool by_position = false, float scale = 1,
             Range local_rows = {0, INT32_MAX});
  void norm(Encoding encoding, int64_t width, int64_t groups_per_row,
            const NormParams& params = kRmsNorm, bool bias = false);
  void linear(const Matrix& matrix, Epilogue epilogue, bool bias, RowKind rows = RowKind::tokens,
              bool quantize_activations = false);
  void fake_quant(const ActivationQuant& input_quant, int64_t width);
  void rope(int64_t head_dim, int64_t heads, int64_t unrotated = 0);
  void attention(const KvLayout& layout, int64_t group, int64_t window, bool with_rope = false,
                 const AttentionExtras& extras = {});
  /// The number of rows in `matrix` is ignored.
  void per_head_matmul(Matrix matrix, int64_t heads, const PerHeadRows& head_rows,
                       bool accumulate = false, RowKind rows = RowKind::tokens);
  void causal_conv1d(Encoding encoding, int64_t width, int64_t kernel_size);
  void gated_delta_net(const DeltaNetShape& heads);
  /// Adds every row-wise op of a forward pass. A row has `groups` groups of `width` values, and
  /// `width` must be even.
  void rowwise_forward_ops(int64_t width, int64_t groups, RowKind rows = RowKind::tokens);
  void unary(const UnaryOp& function, int64_t width, RowKind rows = RowKind::tokens);
  /// Every second row is full of ties, and every third row has a non-finite score.
  void route(int64_t num_experts, const RouterParams& routing, RowKind rows = RowKind::tokens);
  void moe_ffn(const MoeTestConfig& config);
  /// The inputs that belong to remote experts hold NaN.
  void moe_combine(const MoeTestConfig& config);
  void binary(Epilogue epilogue, int64_t width);
  void gather_rows(int64_t width);
  void copy_columns(int64_t in_width, Range columns, int64_t out_width, int64_t first_column,
                    RowKind rows = RowKind::tokens);
  /// Adds a norm, a column slice, a linear op and zero padding. Each op depends on the whole output
  /// of the previous one.
  void linear_between_copies(const Matrix& matrix);
  /// Adds a norm and two linear ops that read it. If `gated`, the first gates the second. Devices
  /// may fuse these ops.
  void norm_then_linears(const Matrix& matrix, bool gated, bool quantize_activations,
                         const NormParams& params = kRmsNorm, bool norm_bias = false,
                         Epilogue gate = Epilogue::silu_gate);
  /// Adds a GEMM with random matrices. The matrices in `gemm_op` supply only their `transposed`
  /// flags and the weight's layout.
  void gemm(op::Gemm gemm_op);
  /// Adds every elementwise training op.
  void flat_training_ops(int64_t count);
  void row_training_ops(int64_t width);
  /// Makes the forward call request no logits. Call this after adding the ops.
  void want_no_outputs() { launch_ = {.tokens = launch_.tokens}; }

 private:
  /// Maps a byte range of `image_` to the device region that will hold it.
  using PlaceFn = std::function<Region(uint64_t offset, uint64_t bytes)>;

  static constexpr int64_t kVocabSize = 11;
  static constexpr std::byte kNanByte{0xff};

  OpTest(const Setup& setup, PlaceFn place);

  Region reserve(uint64_t bytes);
  template <typename T>
  Region add(const std::vector<T>& values) {
    const Region region = reserve(values.size() * sizeof(T));
    std::ranges::copy(std::as_bytes(std::span(values)), &image_[arrays_.back().first]);
    return region;
  }
  std::vector<float> random_floats(int64_t count, float spread) {
    return shardfit::random_floats(count, spread, random_);
  }
  Operand input(RowKind rows, int64_t width) {
    return {add(random_floats(launch_.count(rows) * width, 2)), rows, width};
  }
  /// Adds a random array that ops may read and write. Its final contents are checked.
  Region in_out(int64_t count, float spread = 2) {
    return outputs_.emplace_back(add(random_floats(count, spread)));
  }
  /// An output starts with random data, so the test notices a write to the wrong columns.
  Operand output(RowKind rows, int64_t width) {
    return {in_out(launch_.count(rows) * width), rows, width};
  }
  /// The final contents of a temporary are not checked.
  Operand temporary(int64_t width) {
    unchecked_.push_back(reserve(launch_.tokens * width * sizeof(float)));
    return {unchecked_.back(), RowKind::tokens, width};
  }
  Weight weight(const Matrix& matrix, float spread) {
    return {add(random_weight(matrix, spread, random_)), matrix};
  }
  /// Returns an op that is sized for one token. The caller sets its output.
  rowwise::RouterWeights router_weights_op(int64_t num_experts, RowKind rows, bool by_scores);
  op::StridedMatrix strided(int64_t rows, int64_t columns, int64_t batch, bool transposed);
  op::Norm norm_of(const Operand& in, const Matrix& matrix, const NormParams& params, bool bias);
  Region filled_cache(const op::Attention& attention);
  StackedWeight stacked_weight(const Matrix& matrix, int64_t slots,
                               const std::function<std::vector<std::byte>()>& make);
  op::MoeFfn::Projection projection(const Matrix& matrix, const MoeTestConfig& config,
                                    int64_t slots);
  std::vector<RoutedExpert> random_routing(const MoeTestConfig& config);
  /// Returns a tolerance for each float of `image_`. It covers the error that a correct device adds
  /// by quantizing activations. `reference` must already have run on `image_`.
  std::vector<float> quantization_tolerances() const;
  double compare(std::vector<std::byte> expected, std::vector<std::byte> found) const;

  PlaceFn place_;
  std::vector<std::pair<uint64_t, Region>> arrays_;  // Each has its offset in the image.
  std::vector<std::byte> image_;                     // The contents of memory before the ops run.
  std::vector<SequenceSpan> sequences_;
  std::vector<TokenRecord> tokens_;
  std::vector<TokenRecord> first_tokens_;  // The first token of each sequence.
  std::vector<int32_t> pages_;
  Launch launch_;
  CallRegions regions_;
  std::vector<Op> ops_;
  std::vector<Region> outputs_;
  std::vector<Region> unchecked_;
  std::minstd_rand random_;
};

}  // namespace shardfit
