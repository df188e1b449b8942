// Counts the exact bytes that each unit of a model needs, and adds them up into each device's
// arena. The search and the runtime use the same numbers.
#pragma once

#include <algorithm>
#include <cstdint>
#include <vector>

#include "model/graph/dataflow.h"
#include "model/passes/autograd.h"
#include "plan/devices.h"
#include "plan/unit_placement.h"
#include "quant/kv_layout.h"
#include "quant/moe_shape.h"

namespace shardfit {

/// Everything in an arena starts on a cache line.
constexpr uint64_t kAlignment = 64;
constexpr uint64_t aligned(uint64_t bytes) {
  return round_up(bytes, kAlignment);
}

/// Returns the bytes from the start of one expert's matrix to the start of the next.
inline uint64_t stride_of(const Parameter& parameter) {
  return aligned(parameter.matrix.bytes());
}
/// Returns the bytes from the start of the first expert's matrix to the end of the last.
inline uint64_t stack_bytes(const Parameter& parameter, const Matrix& layout) {
  return (parameter.count() - 1) * aligned(layout.bytes()) + layout.bytes();
}
inline int64_t expert_count(const Graph& model, const PlacementUnit& experts) {
  return model.parameters[experts.nodes.front().parameters.front()].count();
}
inline int64_t top_k_of(const Graph& model, const Node& experts) {
  return model.activations[experts.output].width / model.activations[experts.inputs.front()].width;
}

/// Returns the most bytes that any `rows` consecutive rows of the matrix need. Slices of equal
/// length can differ in size, because some straddle more quantization blocks than others.
uint64_t max_slice_bytes(const Matrix& matrix, int64_t rows);
/// Returns the layout of the rows fetched from a streamed embedding: one row per token, each with
/// its own scales.
Matrix gathered_rows(const Matrix& embedding, int64_t tokens);

/// The training settings that affect memory. In training, one forward call takes the whole batch.
struct TrainingConfig {
  bool gradient_checkpointing = false;
  bool has_teacher = false;
  int fsdp_world_size = 1;  ///< Number of ranks that each trained weight is sharded over.
};

/// A sliding window's ring buffer always has room to roll back this many tokens.
constexpr int64_t kMaxDraftTokens = kPageTokens;
constexpr int64_t kMaxKvTokens = limits::kContext * limits::kBatch;

/// A copy of a sequence's ring buffers, to which the sequence can return.
enum class Snapshot {
  prompt,  ///< From near the end of the prompt, where the next turn of a chat may differ.
  draft,   ///< From before the drafted tokens. Only recurrent state needs it.
};

/// The run-time settings that affect memory. Most are documented in `Plan`.
struct RuntimeConfig {
  int64_t context = 1;
  int64_t batch = 1;
  KvEncoding kv = KvEncoding::f32;
  int threads = 1;
  int64_t chunk_tokens = 1;
  int64_t logit_rows = 1;
  uint64_t piece_bytes = 0;
  bool quantize_activations = false;  ///< Whether matmuls may quantize their inputs.
  int64_t least_prefill_tokens = 2;
  uint64_t gpu_workspace = 0;
  std::optional<TrainingConfig> training;
  int64_t kv_tokens = 0;
  bool prompt_snapshots = false;
  int64_t max_draft_tokens = 0;
  Substitutes substitutes = Substitutes::none;

  Phase phase_of(int64_t tokens) const {
    return tokens < least_prefill_tokens ? Phase::decode : Phase::prefill;
  }
  int64_t pages_per_sequence() const { return ceil_div(context, kPageTokens); }
  int64_t max_pages() const { return batch * pages_per_sequence(); }
  /// Returns the size of the KV pool, which always holds at least one whole context.
  int64_t pages() const {
    if (kv_tokens == 0) return max_pages();
    return std::clamp(ceil_div(kv_tokens, kPageTokens), pages_per_sequence(), max_pages());
  }
  bool substitutes_for(const UnitPlacement& unit) const {
    return substitutes == Substitutes::all ||
           (substitutes == Substitutes::offloaded && unit.stored_on() != unit.device);
  }
  int64_t max_rows(RowKind rows) const {
    return rows == RowKind::logits ? logit_rows : chunk_tokens;
  }
};

/// The memory that one placement unit needs, in bytes.
struct UnitMemory {
  uint64_t weights = 0;
  uint64_t aligned_weights = 0;
  uint64_t substitute = 0;  ///< The 4-bit copy of `weights`. It is 0 for an embedding.
  uint64_t kv = 0;
  uint64_t snapshots = 0;
  /// In Gemma 4, units can share a KV cache. Each shared cache has its own bit, so that a device
  /// counts it only once. The mask is 0 if this unit shares no cache.
  uint64_t shared_kv_mask = 0;
  // The weights of an MoE unit other than its experts. They are not part of `weights`, and are
  // always resident on the device that runs the unit.
  uint64_t resident = 0;
  uint64_t aligned_resident = 0;
  uint64_t activations = 0;  ///< The highest offset at which one of the unit's activations ends.
  /// Offloaded weights are streamed through the slots of a ring buffer. This is the smallest slot
  /// size that works for the unit.
  uint64_t min_slot = 0;
  uint64_t full_slot = 0;  ///< The slot size that holds all its weights at once.
  /// Number of experts. Experts are streamed one at a time, through a cache.
  int64_t experts = 0;
  // The members below are for training. The members above then count only frozen weights.
  uint64_t trained_weights = 0;    ///< This rank's shard of the trained weights.
  uint64_t optimizer_state = 0;    ///< `trained_weights`, plus their gradients and AdamW's moments.
  uint64_t saved_activations = 0;  ///< Saved for the backward pass.
  uint64_t all_gathered = 0;       ///< The unsharded weights and their gradients, under FSDP.

  /// Returns the bytes that stay on the unit's device, apart from the stored weights.
  uint64_t state() const { return kv + snapshots + optimizer_state + saved_activations; }
  bool operator==(const UnitMemory&) const = default;
};

/// The sizes of the inputs that each forward call sends to a device, rounded up to `kAlignment`.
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

/// The memory that each unit of a model needs, independent of its placement. An activation has the
/// same offset on every device, so one pass over the lifetimes serves every placement.
struct MemoryProfile {
  MemoryProfile(const Graph& model, const RuntimeConfig& settings);

  RuntimeConfig config;
  bool tied = false;
  /// Whether unit 1 is a per-layer token embedding, which can be as large as many blocks together.
  bool has_per_layer_embedding = false;
  std::vector<UnitMemory> units;
  /// Offset of each activation. In training, it is the offset of each `Tape` buffer.
  std::vector<uint64_t> activation_offsets;
  std::optional<Tape> tape;  ///< Set in training.
  InputBytes inputs;
  uint64_t cpu_workspace = 0;

  int lm_head() const { return static_cast<int>(units.size()) - 1; }
  bool has_experts() const { return inputs.expert_slots > 0; }
  bool is_experts(int unit) const { return unit <= lm_head() && units[unit].experts > 0; }
  bool has_substitute(int unit, const UnitPlacement& unit_placement) const {
    return units[unit].substitute > 0 && config.substitutes_for(unit_placement);
  }
  /// Returns the first unit of the block that ends just before `unit`.
  int block_before(int unit) const { return unit - (is_experts(unit - 1) ? 2 : 1); }
};

/// Returns whether a linear node may quantize its input.
bool may_quantize_input(const Graph& model, const Node& linear, const RuntimeConfig& config);

KvLayout kv_layout(const LayerState& state, const RuntimeConfig& config);
/// Returns the bytes of one cache page. Recurrent state takes one page per sequence.
uint64_t page_bytes(const LayerState& state, const RuntimeConfig& config);
/// Returns the number of pages in each sequence's ring buffer. A layer uses a ring if it has
/// recurrent state, or a sliding window that is shorter than the context. For other layers, the
/// result is 0.
int32_t ring_pages(const LayerState& state, const RuntimeConfig& config);
uint64_t cache_bytes(const LayerState& state, const RuntimeConfig& config);
bool has_snapshot(const LayerState& state, const RuntimeConfig& config, Snapshot kind);
uint64_t angle_bytes(const Rotary& rotary, const RuntimeConfig& config);

/// Returns the workspace bytes that the GPU kernels need to run at full speed.
uint64_t full_speed_gpu_workspace(const Graph& model, const RuntimeConfig& config);

/// The bytes that a set of units takes on one device. The search checks these sizes against the
/// budget. The runtime lays out the device's single allocation (its arena) with the same sizes, so
/// the two cannot disagree.
struct ArenaLayout {
  explicit ArenaLayout(DeviceKind device_kind) : kind(device_kind) {}

  /// Adds the memory that `unit` needs on the device with index `self`.
  void add(const MemoryProfile& profile, int unit, const UnitPlacement& unit_placement, int self);

  /// Returns the number of slots in the ring buffer for streamed weights. A CPU reads and computes
  /// on the same cores, so it needs only one. Other devices overlap reads with compute, and need
  /// two.
  int ring_slots() const { return kind == DeviceKind::cpu ? 1 : 2; }
  uint64_t ring() const { return ring_slots() * slot; }
  uint64_t expert_cache() const { return expert_slots * expert_slot; }
  /// Grows the expert cache until it holds as many offloaded experts as fit in `bytes`. The cache
  /// never shrinks.
  void grow_expert_cache(uint64_t bytes);
  uint64_t total() const {
    return aligned_weights + substitutes + ring() + expert_cache() + workspace + inputs +
           activations + streamed_kv + kv + snapshots + optimizer_state + saved_activations +
           all_gathered;
  }

  DeviceKind kind;
  bool holds_tied = false;
  bool trains_tied = false;
  uint64_t shared_kv_mask = 0;
  uint64_t weights = 0;
  uint64_t trained_weights = 0;
  int64_t streamed_experts = 0;
  // The sections of the arena, in order.
  uint64_t aligned_weights = 0;
  uint64_t substitutes = 0;
  uint64_t slot = 0;
  int64_t expert_slots = 0;
  uint64_t expert_slot = 0;
  uint64_t workspace = 0;
  uint64_t inputs = 0;
  uint64_t activations = 0;
  uint64_t streamed_kv = 0;
  uint64_t kv = 0;
  uint64_t snapshots = 0;
  uint64_t optimizer_state = 0;
  uint64_t saved_activations = 0;
  uint64_t all_gathered = 0;
};

}  // namespace shardfit
