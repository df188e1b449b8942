#pragma once

#include <optional>
#include <set>
#include <vector>

#include "runtime/arena.h"
#include "runtime/weight_files.h"

namespace shardfit {

/// What one device does between two points where queues must meet.
struct Stage {
  struct Transfer {
    int source = 0;
    Operand from;
    Operand to;
    int64_t experts = 0;  ///< If not 0, the value holds choices among so many.
  };
  struct Read {
    StoredRange from;  ///< In a shard, or in the arena of the device that lends it.
    Region to;
    /// If not 0, `from` is the first of a table's runs, each of which serves so many entries. The
    /// run of each token is wanted.
    int64_t ids_per_run = 0;
    int64_t skipped_ids = 0;  ///< Of the first run, since another rank holds them.
  };
  /// A value that goes to a peer or comes from one. Without a peer, it is summed over the group.
  struct Exchange {
    std::optional<Operand> given;
    std::optional<Operand> taken;
    std::optional<int> peer;
  };
  /// A layer's cache that comes from the host before the operations, and goes back after them.
  struct CacheLoan {
    Region home;
    Region borrowed;
    uint64_t page_bytes = 0;
    int32_t ring_pages = 0;

    Region pages_of(const Region& cache, Range pages) const {
      return cache.part(pages.begin * page_bytes, pages.size() * page_bytes);
    }
  };

  int device = 0;
  Rows rows = Rows::tokens;  ///< A call without any such rows skips the stage.
  int store = 0;             ///< Where its weights lie, as `Home::store` says.

  // What must arrive before the operations run.
  std::optional<Transfer> transfer;
  std::vector<Read> reads;  ///< Into `slot`.
  /// If the reads are of a table: what of each token they depend on.
  int32_t TokenRecord::*gathers = nullptr;
  Range held;  ///< The entries that the table has.
  int slot = 0;
  std::optional<CacheLoan> cache_loan;

  /// The one operation is of this unit's experts, which `ExpertStream` brings by these choices.
  std::optional<std::pair<int, Operand>> experts;

  std::vector<Op> ops;
  /// A tapped value that the last operation completes.
  std::optional<std::pair<ValueId, Operand>> tapped;
  std::optional<Exchange> exchange;  ///< After the operations.
};

/// Binds the steps to memory, and cuts them at changes of device, at taps and exchanges, and
/// wherever streamed weights fill a slot of the ring.
std::vector<Stage> lower(const Description& model, const Placement& placement, Phase phase,
                         const Footprint& footprint, const std::vector<Arena>& arenas,
                         const WeightFiles& files, const std::set<ValueId>& tapped);

/// Where a device holds a value.
Operand operand_of(ValueId value, const Description& model, const Footprint& footprint,
                   const Arena& arena);

}  // namespace shardfit
