// The inputs of one forward call: tokens, positions, RoPE angles and KV cache page tables.
#pragma once

#include <span>
#include <vector>

#include "distributed/transport.h"
#include "runtime/arena.h"
#include "runtime/kv_pool.h"

namespace shardfit {

struct BatchToken {
  TokenId id = 0;
  SlotId slot = 0;
  int64_t position = 0;  ///< Must be the next position of the slot's sequence.
  /// The known length of the sequence, which some RoPE scalings depend on. It is the prompt's
  /// length during chunked prefill, and `position + 1` afterwards.
  int64_t known_length = 0;
  bool wants_logits = false;
  /// The input of an MTP head, which is all zeros if this is empty.
  std::span<const float> hidden_state;
};

/// The weights with which a forward call runs.
enum class WeightSet { exact, substitute };

/// The current forward call, in the form that devices read. Uploads are asynchronous, so the batch
/// must not change until the devices have been synchronized.
class ForwardBatch {
 public:
  ForwardBatch(const ModelConfig& model_config, const RuntimeConfig& config);

  /// Validates all tokens, and only then appends them to their slots. Throws if the pool has too
  /// few free pages for them.
  void set(std::span<const BatchToken> tokens, KvPool& kv_pool, WeightSet weights);
  /// Copies rank 0's batch to every other rank.
  void broadcast(Transport& transport);
  void copy_to(Device& device, const Arena& arena) const;

  Launch launch() const { return {std::ssize(records_), std::ssize(outputs_)}; }
  WeightSet weights() const { return weights_; }
  std::span<const SnapshotCopy> snapshot_copies() const { return snapshot_copies_; }
  std::span<const TokenRecord> records() const { return records_; }
  std::span<const float> rope_angles(size_t rotary) const { return rope_angles_[rotary]; }
  /// `pages_held` returns all KV cache pages of the batch's sequences. `pages_written` returns only
  /// the pages that this forward call writes. `pages_per_ring` is the size of a sliding-window
  /// layer's ring buffer, or 0 for any other layer. A call to either function invalidates the
  /// previous result.
  std::span<const Range> pages_held(int32_t pages_per_ring);
  std::span<const Range> pages_written(int32_t pages_per_ring);

 private:
  void validate_and_reserve(std::span<const BatchToken> tokens, KvPool& kv_pool);

  const ModelConfig& model_config_;
  RuntimeConfig config_;
  WeightSet weights_ = WeightSet::exact;
  std::vector<SnapshotCopy> snapshot_copies_;
  std::vector<TokenRecord> records_;
  std::vector<int32_t> outputs_;
  std::vector<std::vector<float>> rope_angles_;
  std::vector<int32_t> page_tables_;
  std::vector<Range> page_ranges_;
  std::vector<int64_t> per_slot_;
};

}  // namespace shardfit
