#pragma once

#include <functional>
#include <map>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "runtime/read_ahead.h"
#include "runtime/sequences.h"
#include "runtime/stages.h"

namespace shardfit {

struct BatchToken {
  TokenId id = 0;
  SequenceId sequence = 0;
  int64_t position = 0;  ///< Must be the sequence's next.
  /// How long the sequence is known to be, which some RoPE scalings depend on: the whole prompt
  /// while that is fed in chunks, and `position + 1` afterwards.
  int64_t known_length = 0;
  bool wants_logits = false;
};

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

  /// Reads the weights once, from memory or disk, and returns how many bytes that was.
  uint64_t scan_weights();

 private:
  struct PreparedStage {
    Stage stage;
    std::unique_ptr<Program> program;
    size_t first_read = 0;  ///< In the cycle of the read-ahead.
  };

  void load_weights(const Reporter& reporter);
  void prepare(std::vector<Stage> stages);
  void check(std::span<const BatchToken> tokens);
  void send_inputs(std::span<const BatchToken> tokens);
  void run(PreparedStage& prepared);
  void queue_reads(const PreparedStage& prepared);
  void settle();
  void settle_quietly() noexcept;

  std::shared_ptr<const Description> model_;
  Sizing sizing_;
  std::vector<File> shards_;
  std::vector<std::unique_ptr<Device>> devices_;
  std::vector<Arena> arenas_;
  std::vector<std::vector<Event>> slots_freed_;
  std::vector<PreparedStage> body_;
  std::vector<PreparedStage> head_;
  std::map<ValueId, Taps::mapped_type> taps_;
  Operand logits_;
  ReadAhead read_ahead_;
  Sequences sequences_;

  // The call in flight. Devices read these until it has settled.
  Launch launch_;
  std::vector<TokenRecord> records_;
  std::vector<int32_t> outputs_;
  std::vector<float> angles_;
  std::vector<int32_t> page_tables_;
  std::vector<int64_t> per_sequence_;
  std::vector<float> logits_row_;
};

}  // namespace shardfit
