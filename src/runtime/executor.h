// Loads a model's graph onto its devices and runs forward calls on it.
#pragma once

#include <functional>
#include <map>
#include <memory>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "distributed/communicator.h"
#include "runtime/expert_stream.h"
#include "runtime/lowering.h"
#include "runtime/read_ahead.h"
#include "runtime/runner.h"

namespace shardfit {

/// Callbacks that observe activations, by activation name. The activation must have survived
/// `fuse`. Each callback receives the rows of the current forward call.
using Taps = std::map<std::string, std::function<void(std::span<const float>)>>;

/// Returns empty KV slots that suit all of the model's layers.
KvSlots make_kv_slots(const Graph& model, const RuntimeConfig& config);
/// Throws unless `output` is in [0, outputs).
void check_output_index(int64_t output, int64_t outputs);

/// A model, or one rank's shard of it, loaded on its devices. The constructor allocates all memory,
/// exactly as the planner counted it.
class Executor final : public Runner {
 public:
  struct Devices {
    // NOLINTNEXTLINE(google-explicit-constructor): most callers have no communicator.
    Devices(std::vector<std::unique_ptr<Device>> opened,
            std::unique_ptr<Communicator> rank_communicator = nullptr)
        : all(std::move(opened)), communicator(std::move(rank_communicator)) {}

    std::vector<std::unique_ptr<Device>> all;
    std::unique_ptr<Communicator>
        communicator;  ///< Null unless the executor is one of several ranks.
  };

  Executor(std::shared_ptr<const Graph> model, const Placement& placement, Devices devices,
           std::vector<File> shards, const Reporter& reporter, const CheckConfig& checks = {},
           const Taps& taps = {});
  Executor(const Executor&) = delete;
  Executor& operator=(const Executor&) = delete;
  ~Executor() override;

  const Graph& model() const override { return *model_; }
  const RuntimeConfig& runtime_config() const override { return config_; }
  KvSlots& kv_slots() override { return kv_slots_; }
  const WeightFiles& files() const { return files_; }

  void forward(std::span<const BatchToken> tokens) override;
  // The two halves of `forward`, which ranks call separately. `next_batch` waits for the previous
  // forward call to finish.
  ForwardBatch& next_batch();
  void run_batch();

  /// A shard returns only its own part of the logits, which may be empty.
  std::span<float> logits(int64_t output) override;
  bool can_sample() const override;
  SampleResult sample(int64_t output, const Sampling& sampling, std::span<const TokenId> penalized,
                      double uniform) override;

  std::vector<BlockOutput> take_trace() override { return std::exchange(trace_, {}); }
  uint64_t scan_weights() override;
  uint64_t disk_bytes() override { return disk_bytes_ + experts_.disk_bytes(); }
  void check_weights() const override;

 private:
  struct PreparedSegment {
    Segment segment;
    std::unique_ptr<Program> program;
    size_t first_read = 0;  ///< Index of its first read in the read-ahead cycle.
  };
  /// The segments that a forward call runs in one phase (prefill or decode).
  struct PhaseSchedule {
    std::vector<PreparedSegment> body;
    std::vector<PreparedSegment> lm_head;
    ReadAhead read_ahead;
    Operand logits;

    int lm_head_device() const { return lm_head.back().segment.device; }
  };

  void set_taps(const Taps& taps);
  void tap_blocks();
  PhaseSchedule prepare(std::vector<Segment> segments, bool uses_disk);
  void pin_offloaded_memory(const Placement& placement, const Reporter& reporter);
  Region compute_logits(int64_t output);
  void verify();
  void run(PreparedSegment& prepared);
  void transfer(const Segment::Transfer& request, int device, int64_t rows);
  void queue_reads(const PreparedSegment& prepared);
  void communicate(const Segment::Communication& request, int64_t rows);
  void synchronize();

  std::shared_ptr<const Graph> model_;
  RuntimeConfig config_;
  WeightFiles files_;
  std::vector<std::unique_ptr<Device>> devices_;
  std::unique_ptr<Communicator> communicator_;
  CheckedCopier copier_;
  std::vector<std::unique_ptr<PinnedMemory>> pins_;
  std::vector<Arena> arenas_;
  std::vector<std::vector<Event>> stream_slots_freed_;
  std::vector<PhaseSchedule> schedules_;  // Decode, then prefill if that differs.
  std::map<ActivationId, std::function<void(int device, std::vector<float>)>> taps_;
  std::vector<BlockOutput> trace_;
  KvSlots kv_slots_;
  ExpertStream experts_;
  uint64_t disk_bytes_ = 0;

  // State of the current forward call.
  ForwardBatch batch_;
  Launch launch_;
  PhaseSchedule* schedule_ = nullptr;
  std::vector<float> logits_row_;
  std::vector<RoutedExpert> routed_experts_;
  bool is_verified_ = false;
};

}  // namespace shardfit
