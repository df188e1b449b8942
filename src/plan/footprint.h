#pragma once

#include <cstdint>
#include <vector>

#include "encoding/expert_shape.h"
#include "encoding/kv_layout.h"
#include "model/flow.h"
#include "plan/devices.h"
#include "plan/home.h"

namespace shardfit {

/// Everything in an arena starts on a cache line.
constexpr uint64_t kAlignment = 64;
constexpr uint64_t aligned(uint64_t bytes) {
  return round_up(bytes, kAlignment);
}

/// From one expert's part of a parameter to the next one's.
inline uint64_t stride_of(const Parameter& parameter) {
  return aligned(parameter.matrix.bytes());
}
/// From the first expert's start to the last one's end.
inline uint64_t stack_bytes(const Parameter& parameter) {
  return (parameter.count() - 1) * stride_of(parameter) + parameter.matrix.bytes();
}
inline int64_t expert_count(const Description& model, const Unit& experts) {
  return model.parameters[experts.steps.front().parameters.front()].count();
}
inline int64_t chosen_experts(const Description& model, const Step& experts) {
  return model.values[experts.output].width / model.values[experts.inputs.front()].width;
}

/// The most that any run of `rows` rows takes, wherever it starts.
uint64_t most_bytes(const Matrix& matrix, int64_t rows);
/// Of an embedding that is streamed: the row of each token, with scales of its own.
Matrix gathered_rows(const Matrix& table, int64_t tokens);

/// What sizes depend on in training, where one call takes the whole batch.
struct Training {
  bool recomputes = false;
  bool has_teacher = false;
  int sharers = 1;             ///< The ranks among which each trained weight is divided.
  uint64_t teacher_bytes = 0;  ///< To leave free beside the head.
};

/// The settings that sizes depend on, as `Plan` describes them.
struct Sizing {
  int64_t context = 1;
  int64_t batch = 1;
  KvEncoding kv = KvEncoding::f32;
  int threads = 1;
  int64_t chunk_tokens = 1;
  int64_t logit_rows = 1;
  uint64_t piece_bytes = 0;
  bool may_round = false;  ///< The inputs of products.
  int64_t least_prefill_tokens = 2;
  uint64_t gpu_workspace = 0;
  std::optional<Training> training;

  Phase phase_of(int64_t tokens) const {
    return tokens < least_prefill_tokens ? Phase::decode : Phase::prefill;
  }
  int64_t pages_per_sequence() const { return ceil_div(context, kPageTokens); }
  int64_t pages() const { return batch * pages_per_sequence(); }
  int64_t most_rows(Rows rows) const { return rows == Rows::logits ? logit_rows : chunk_tokens; }
};

struct UnitNeeds {
  uint64_t weights = 0;
  uint64_t aligned_weights = 0;
  uint64_t kv = 0;
  uint64_t shared_cache =
      0;  ///< A bit, if `kv` is one cache for all the units with it on a device.
  // Those of the steps after its experts. They are not among the others, and lie wherever it runs.
  uint64_t resident = 0;
  uint64_t aligned_resident = 0;
  uint64_t activations = 0;  ///< The end of the furthest value that it touches.
  uint64_t least_slot = 0;   ///< To stream it at all.
  uint64_t useful_slot = 0;  ///< To stream it in one piece.
  int64_t experts = 0;       ///< If it has any, they are streamed one at a time, through a cache.
  // In training. The members above then count only the weights that are frozen.
  uint64_t trained_weights = 0;  ///< This rank's part.
  uint64_t learned = 0;          ///< That, its gradients and the optimizer's state.
  uint64_t kept = 0;             ///< For the backward pass.
  uint64_t gathered = 0;         ///< All ranks' parts of its weights, and their gradients.

  /// What stays on its device beside the stored weights.
  uint64_t state() const { return kv + learned + kept; }
  bool operator==(const UnitNeeds&) const = default;
};

/// The aligned sizes of what each forward call sends to a device.
struct InputBytes {
  uint64_t tokens = 0;
  uint64_t outputs = 0;
  uint64_t angles = 0;
  uint64_t page_tables = 0;
  uint64_t expert_slots = 0;
  uint64_t training = 0;

  uint64_t total() const {
    return tokens + outputs + angles + page_tables + expert_slots + training;
  }
};

/// What each part of a model takes, wherever it goes. A value has the same offset on every device,
/// so one pass over the lifetimes serves every placement.
struct Footprint {
  Footprint(const Description& model, const Sizing& settings);

  Sizing sizing;
  bool tied = false;
  bool has_second_table = false;  ///< Unit 1 is one of tokens, and may be larger than many blocks.
  std::vector<UnitNeeds> units;
  std::vector<uint64_t> value_offsets;  ///< In training, of the values of the `Tape`.
  InputBytes inputs;
  uint64_t cpu_workspace = 0;

  int head() const { return static_cast<int>(units.size()) - 1; }
  bool has_experts() const { return inputs.expert_slots > 0; }
  bool is_experts(int unit) const { return unit <= head() && units[unit].experts > 0; }
  /// The first unit of the block that ends just before `unit`.
  int block_before(int unit) const { return unit - (is_experts(unit - 1) ? 2 : 1); }
};

KvLayout kv_layout(const LayerState& state, const Sizing& sizing);
/// A fixed state is one page for each sequence.
uint64_t page_bytes(const LayerState& state, const Sizing& sizing);
/// The pages of each sequence's ring, for a fixed state or a window that is shorter than the
/// context; else 0.
int32_t ring_pages(const LayerState& state, const Sizing& sizing);
uint64_t cache_bytes(const LayerState& state, const Sizing& sizing);
uint64_t angle_bytes(const Rotary& rotary, const Sizing& sizing);

/// What a GPU's kernels need to run at full speed.
uint64_t useful_gpu_workspace(const Description& model, const Sizing& sizing);

/// The bytes that a set of units takes on one device. The search compares them with a budget and
/// the runtime cuts its arena by them, so the two cannot disagree.
struct DeviceUse {
  explicit DeviceUse(DeviceKind device_kind) : kind(device_kind) {}

  /// Adds the part of a unit's home that falls to the device numbered `self`.
  void add(const Footprint& footprint, int unit, const Home& home, int self);

  /// A CPU reads and multiplies on the same cores, in turn; elsewhere the two overlap.
  int ring_slots() const { return kind == DeviceKind::cpu ? 1 : 2; }
  uint64_t ring() const { return ring_slots() * slot; }
  uint64_t expert_cache() const { return expert_slots * expert_slot; }
  /// Lets the cache hold as many of the streamed experts as fit in `bytes`, if that is more.
  void grow_expert_cache(uint64_t bytes);
  uint64_t total() const {
    return aligned_weights + ring() + expert_cache() + workspace + inputs + activations +
           borrowed_kv + kv + learned + kept + gathered;
  }

  DeviceKind kind;
  bool holds_tied = false;
  bool trains_tied = false;
  uint64_t shared_caches = 0;
  uint64_t weights = 0;
  uint64_t trained_weights = 0;
  int64_t streamed_experts = 0;
  // The sections of the arena, in order.
  uint64_t aligned_weights = 0;
  uint64_t slot = 0;
  int64_t expert_slots = 0;
  uint64_t expert_slot = 0;
  uint64_t workspace = 0;
  uint64_t inputs = 0;
  uint64_t activations = 0;
  uint64_t borrowed_kv = 0;
  uint64_t kv = 0;
  uint64_t learned = 0;
  uint64_t kept = 0;
  uint64_t gathered = 0;
};

}  // namespace shardfit
