// Lowers a placed graph to segments: lists of device ops that are bound to memory.
#pragma once

#include <optional>
#include <set>
#include <vector>

#include "runtime/arena.h"
#include "runtime/weight_files.h"

namespace shardfit {

/// The work of one device between two points where queues must synchronize.
struct Segment {
  /// A copy of an activation from the device `source`.
  struct Transfer {
    int source = 0;
    Operand from;
    Operand to;
    /// If not 0, the activation holds routed experts, whose indices must be below this count.
    int64_t expert_count = 0;
  };
  /// A read of streamed weights into the ring buffer.
  struct Read {
    StoredRange from;  ///< In a checkpoint file, or in the arena of the storage device.
    Region to;
    /// If not 0, the read gathers from an embedding. `from` is then the first of many equal runs of
    /// bytes, each of which serves this many token ids. The run of each token in the batch is read.
    int64_t ids_per_run = 0;
    int64_t skipped_ids = 0;  ///< Ids at the start of the first run that another rank holds.
  };
  /// A send to `peer` or a receive from it. Without a peer, an all-reduce over the rank's group.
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
  RowKind rows = RowKind::tokens;  ///< A call with no rows of this kind skips the segment.
  int storage_device = 0;          ///< As returned by `UnitPlacement::stored_on`.

  // The data that must arrive before the ops run.
  std::optional<Transfer> transfer;
  std::vector<Read> reads;  ///< These fill `stream_slot`.
  /// If the reads gather from an embedding, the field that indexes it: token id or position.
  int32_t TokenRecord::*gather_by = nullptr;
  Range local_rows;  ///< The embedding rows that this rank holds.
  int stream_slot = 0;
  std::optional<KvOffload> kv_offload;

  /// Set if the only op is an MoE FFN whose experts `ExpertStream` fetches. Holds the index of the
  /// placement unit, and the operand with the routed experts.
  std::optional<std::pair<int, Operand>> streamed_experts;

  std::vector<Op> ops;
  /// A tapped activation that the last op completes.
  std::optional<std::pair<ActivationId, Operand>> tapped;
  std::optional<Communication> communication;  ///< Runs after the ops.
};

/// Binds the graph's nodes to memory and splits them into segments. A segment ends at a change of
/// device, at a tap, at communication between ranks, and where streamed weights fill a ring slot.
std::vector<Segment> lower(const Graph& model, const Placement& placement, Phase phase,
                           const MemoryProfile& profile, const std::vector<Arena>& arenas,
                           const WeightFiles& files, const std::set<ActivationId>& tapped);

/// Returns the location of an activation in a device's arena.
Operand operand_of(ActivationId activation, const Graph& model, const MemoryProfile& profile,
                   const Arena& arena);

}  // namespace shardfit
