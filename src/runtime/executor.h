#pragma once

#include <functional>
#include <map>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "runtime/call_inputs.h"
#include "runtime/expert_stream.h"
#include "runtime/read_ahead.h"
#include "runtime/stages.h"

namespace shardfit {

/// Callbacks by the name of a value, which must have survived `fuse`. Each gets the call's rows.
using Taps = std::map<std::string, std::function<void(std::span<const float>)>>;

/// A model loaded on its devices. All of its memory is taken here, as the placement counted it.
class Executor {
 public:
  Executor(std::shared_ptr<const Description> model, const Placement& placement,
           std::vector<std::unique_ptr<Device>> devices, std::vector<File> shards,
           const Reporter& reporter, const Taps& taps = {});
  Executor(const Executor&) = delete;
  Executor& operator=(const Executor&) = delete;
  ~Executor();

  const Description& model() const { return *model_; }
  const Sizing& sizing() const { return sizing_; }
  Sequences& sequences() { return sequences_; }

  /// Feeds up to `chunk_tokens` tokens of any sequences, so prefill and decode mix.
  void forward(std::span<const BatchToken> tokens);
  /// The logits of the last call's `output`th wanted token, valid until the next call of either
  /// function. The head runs a window at a time, so asking in rising order is cheapest.
  std::span<float> logits(int64_t output);

  /// Whether the device that has the logits can `pick` from them, so that they need not travel.
  bool can_pick() const;
  /// As `Picker::pick`. It uses up that output's logits.
  Pick pick(int64_t output, const Sampling& sampling, std::span<const TokenId> penalized,
            double uniform);

  /// Reads the weights once, from where a decode step gets them, and returns how many bytes that
  /// was.
  uint64_t scan_weights();
  /// What forward calls have read from files so far.
  uint64_t disk_bytes() const { return disk_bytes_ + experts_.disk_bytes(); }
  /// Reads the files again for a weight that is NaN or infinite, and throws an InputError for it.
  void check_weights() const;

 private:
  struct PreparedStage {
    Stage stage;
    std::unique_ptr<Program> program;
    size_t first_read = 0;  ///< In the cycle of the read-ahead.
  };
  /// The way through the devices that the calls of one phase take.
  struct Route {
    std::vector<PreparedStage> body;
    std::vector<PreparedStage> head;
    ReadAhead read_ahead;
    Operand logits;

    int head_device() const { return head.back().stage.device; }
  };

  std::set<ValueId> set_taps(const Taps& taps);
  Route prepare(std::vector<Stage> stages, bool uses_disk);
  void pin_lenders(const Placement& placement, const Reporter& reporter);
  Region compute_logits(int64_t output);
  void run(PreparedStage& prepared);
  void queue_reads(const PreparedStage& prepared);
  void settle();
  void settle_quietly() noexcept;

  std::shared_ptr<const Description> model_;
  Sizing sizing_;
  WeightFiles files_;
  std::vector<std::unique_ptr<Device>> devices_;
  std::vector<std::unique_ptr<Pin>> pins_;
  std::vector<Arena> arenas_;
  std::vector<std::vector<Event>> slots_freed_;
  std::vector<Route> routes_;  // Decode's, then prefill's if that differs.
  std::map<ValueId, Taps::mapped_type> taps_;
  Sequences sequences_;
  ExpertStream experts_;
  uint64_t disk_bytes_ = 0;

  // The call in flight.
  CallInputs inputs_;
  Launch launch_;
  Route* route_ = nullptr;
  std::vector<float> logits_row_;
};

}  // namespace shardfit
