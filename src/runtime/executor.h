// Loads a graph onto its devices and runs it. Inference, calibration and training all use it.
#pragma once

#include <functional>
#include <map>
#include <memory>
#include <span>
#include <utility>
#include <vector>

#include "runtime/expert_stream.h"
#include "runtime/lowering.h"
#include "runtime/runner.h"

namespace shardfit {

/// Callbacks that run during a forward call. Activations have one row for each token of the call.
struct ForwardHooks {
  /// Fills one of `Graph::inputs`.
  std::function<void(ActivationId, std::span<float>)> fill_input;
  /// Receives one of `Graph::outputs`, as soon as it is computed.
  std::function<void(ActivationId, std::span<const float>)> take_output;
  /// In training, enqueues the ops of one unit. The unit's inputs and frozen weights are already on
  /// its device.
  std::function<void(const UnitPass&)> run_pass;
};

/// Returns an empty KV pool that accounts for the model's sliding-window and recurrent layers.
KvPool make_kv_pool(const Graph& model, const RuntimeConfig& config);
/// Throws unless `output` is in [0, outputs).
void check_output_index(int64_t output, int64_t outputs);

/// The constructor allocates all memory, exactly as the planner counted it.
class Executor final : public Runner {
 public:
  /// `devices` and `communicator` are as in `DeviceSet`.
  Executor(std::shared_ptr<const Graph> model, const Placement& placement,
           std::vector<std::unique_ptr<Device>> devices, std::vector<File> shards,
           const Reporter& reporter, const CheckConfig& checks = {},
           std::unique_ptr<Communicator> communicator = nullptr);
  Executor(const Executor&) = delete;
  Executor& operator=(const Executor&) = delete;
  ~Executor() override { devices_.drain(); }

  const Graph& model() const override { return *model_; }
  const RuntimeConfig& runtime_config() const override { return profile_.config; }
  KvPool& kv_pool() override { return kv_pool_; }
  std::span<const File> files() const { return weights_.files(); }
  DeviceSet& devices() { return devices_; }

  using Runner::forward;
  void forward_with(WeightSet weights, std::span<const BatchToken> tokens) override;
  void forward(std::span<const BatchToken> tokens, const ForwardHooks& hooks,
               WeightSet weights = WeightSet::exact);
  // The two halves of `forward`, which ranks call separately. `next_batch` waits for the previous
  // forward call to finish.
  ForwardBatch& next_batch();
  void run_batch(const ForwardHooks& hooks = {});

  /// With several ranks, each returns only its own part of the logits, which may be empty.
  std::span<float> logits(int64_t output) override;
  /// With several ranks, only those of the last pipeline stage have hidden states.
  void read_hidden_states(Range outputs, std::span<float> to) override;
  bool can_sample() const override;
  SampleResult sample(int64_t output, const Sampling& sampling, std::span<const TokenId> penalized,
                      double uniform) override;

  std::vector<BlockOutput> take_trace() override { return std::exchange(trace_, {}); }
  uint64_t scan_weights() override;
  uint64_t disk_bytes() override { return weights_.disk_bytes(); }
  void check_weights() const override { check_unquantized_weights(*model_, files()); }
  /// Waits for all devices. Throws a FaultError if a device or a copy cannot be trusted.
  void verify();

  // The rest is for training, in which a forward call also runs the backward pass.
  const Tape& tape() const { return profile_.tape.value(); }
  int device_of(int unit) const { return assignment_[unit].device; }
  Operand operand(ActivationId buffer, int device) const {
    return operand_of(buffer, *model_, profile_, devices_.arena(device));
  }
  /// Enqueues the forward ops of a node, and fetches the experts that they need.
  void run_node(const UnitPass& pass, const Node& node, const NodeBinding& binding,
                const Launch& launch);
  /// Calls `use` for each expert in turn, with its slot in the pass's stacked weights.
  void for_each_expert(const UnitPass& pass, std::span<const int32_t> experts,
                       const ExpertStream::UseExpert& use);

 private:
  /// The segments that a forward call runs in one `Phase`.
  struct PhaseSchedule {
    std::vector<Segment> body;
    std::vector<Segment> lm_head;
    ReadAhead read_ahead;
    Operand logits;
    Phase phase = Phase::decode;

    int lm_head_device() const { return lm_head.back().device; }
  };

  void choose_traced_outputs();
  PhaseSchedule prepare(std::vector<Segment> segments);
  void load_weights(const Placement& placement, const Reporter& reporter);
  void copy_snapshot(const SnapshotCopy& copy);
  Region compute_logits(int64_t output);
  void verify_logits();
  void run(const Segment& segment, const ForwardHooks& hooks);
  void transfer(const Segment::Transfer& request, int device, int64_t rows);
  void communicate(const Segment::Communication& request, int64_t rows);
  void deliver(ActivationId activation, const Operand& from, int device, const ForwardHooks& hooks);

  std::shared_ptr<const Graph> model_;
  Assignment assignment_;
  MemoryProfile profile_;
  DeviceSet devices_;
  WeightStore weights_;
  ExpertStream experts_;
  std::map<Phase, PhaseSchedule> schedules_;    // Prefill is absent if it runs like decode.
  std::map<ActivationId, BlockOutput> traced_;  // Templates for the entries of `trace_`.
  std::vector<BlockOutput> trace_;
  KvPool kv_pool_;

  // State of the current forward call.
  ForwardBatch batch_;
  Launch launch_;
  PhaseSchedule* schedule_ = nullptr;
  std::vector<float> logits_row_;
  std::vector<RoutedExpert> routed_experts_;
  bool is_verified_ = false;
};

}  // namespace shardfit
