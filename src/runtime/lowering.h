// Lowers a placed graph to segments: lists of device ops that are bound to memory.
#pragma once

#include <optional>
#include <set>
#include <vector>

#include "runtime/lower_node.h"
#include "runtime/weight_store.h"

namespace shardfit {

/// The forward or backward pass of one unit in training. Its ops depend on the sizes of each batch,
/// so they are enqueued eagerly and not replayed.
struct UnitPass {
  int unit = 0;
  int device = 0;
  bool is_backward = false;  ///< The LM head has a single pass, which is both forward and backward.
  std::map<ParameterId, StackedWeight> frozen_weights;
  // As in `NodeBinding`.
  Region expert_slots;
  bool is_gathered = false;
};

/// The work of one device between two points where queues must synchronize.
struct Segment {
  /// A copy of an activation from the device `source`.
  struct Transfer {
    int source = 0;
    Operand from;
    Operand to;
    /// If not 0, the activation is an MoE router's output, and its expert indices must be below
    /// this count.
    int64_t expert_count = 0;
  };
  /// A send to `peer` or a receive from it. If `peer` is unset, this is an all-reduce over the
  /// tensor-parallel group.
  struct Communication {
    std::optional<Operand> input;
    std::optional<Operand> output;
    std::optional<int> peer;
  };
  /// A layer's KV cache that is uploaded from the host before the ops, and written back after them.
  struct KvOffload {
    Region host_copy;
    Region device_copy;
    uint64_t page_bytes = 0;
    int32_t ring_pages = 0;

    Region pages_of(const Region& cache, Range pages) const {
      return cache.part(pages.begin * page_bytes, pages.size() * page_bytes);
    }
  };

  int device = 0;
  RowKind rows = RowKind::tokens;  ///< A call with no such rows skips the segment.

  // The data that must arrive before the ops run.
  std::optional<std::pair<ActivationId, Operand>> input;  ///< One of the graph's inputs.
  std::optional<Transfer> transfer;
  SlotFill streamed_weights;
  std::optional<KvOffload> kv_offload;

  /// Set if the only op is an MoE FFN whose experts `ExpertStream` fetches. Holds the index of the
  /// placement unit, and the operand with the routed experts.
  std::optional<std::pair<int, Operand>> streamed_experts;

  std::optional<UnitPass> pass;  ///< Runs before the ops.
  std::vector<Op> ops;
  std::unique_ptr<Program> program;  ///< The executor prepares this from the ops, if there are any.
  /// An activation to hand to the host after the last op.
  std::optional<std::pair<ActivationId, Operand>> output;
  std::optional<Communication> communication;  ///< Runs after the ops.
};

/// Binds the graph's nodes to memory and splits them into segments. A segment ends at a change of
/// device, at each of `outputs`, at communication between ranks, and where streamed weights fill a
/// ring slot. In training, the segments cover both the forward and the backward pass. In
/// `Phase::draft`, units use their substitute weights.
std::vector<Segment> lower(const Graph& model, const Placement& placement, Phase phase,
                           const MemoryProfile& profile, const DeviceSet& devices,
                           const WeightStore& weights, const std::set<ActivationId>& outputs);

/// Returns where an activation lies in an arena. In training, `activation` names a buffer of the
/// autograd `Tape`.
Operand operand_of(ActivationId activation, const Graph& model, const MemoryProfile& profile,
                   const Arena& arena);

}  // namespace shardfit
