// Holds the trainable weights, their gradients and AdamW's moments, replicated or sharded by rank.
#pragma once

#include <array>
#include <map>

#include "distributed/transport.h"
#include "plan/memory/training.h"
#include "runtime/executor.h"

namespace shardfit::train {

/// With DDP, every rank holds all of the state. With FSDP, each rank holds a shard of every
/// parameter. Weights are then all-gathered for each use, one placement unit (see `PlacementUnit`)
/// at a time. All ranks must make each call together, unless its comment says otherwise.
class OptimizerState {
 public:
  enum class Array { weights, gradients, exp_avg, exp_avg_sq };

  OptimizerState(Executor& executor, Transport& ranks);

  std::vector<ParameterId> ids() const;
  /// Loads the weights from the checkpoint, or initializes a new adapter as PEFT does. Returns the
  /// number of pruned matrices, whose zeros are preserved.
  int64_t initialize(uint64_t seed);

  // `all_gather_unit` makes a unit's full weights available on its device. `weights` and
  // `gradients` are valid only for the unit that was gathered last.
  void all_gather_unit(int unit, bool with_gradients);
  Region weights(ParameterId id) const { return entries_.at(id).full_weights; }
  Region gradients(ParameterId id) const { return entries_.at(id).full_gradients; }
  /// Adds a unit's gradients to the ranks' shards. Call it after the unit's backward pass.
  void reduce_scatter_unit(int unit);
  /// Whether `condition` holds on this rank or, with FSDP, on any other.
  bool on_any_shard(bool condition);

  /// All-reduces replicated gradients, zeroes the gradients of pruned weights, and returns the
  /// global gradient norm.
  double reduce_gradients();
  /// Applies one AdamW step. The caller sets only the scalars of `settings`.
  void update(rowwise::AdamW settings);

  /// Stores the part of `values` that falls in this rank's shard. A rank may call this on its own.
  void write(Array array, ParameterId id, int64_t first, std::span<const float> values);
  /// Runs `work` on rank 0 only. `work` may call `read` to get unsharded values. The other ranks
  /// send their shards on request.
  void with_full_state(const std::function<void()>& work);
  void read(Array array, ParameterId id, int64_t first, std::span<float> values);

 private:
  struct Entry {
    int device = 0;
    OptimizerStateLayout shape;
    Range shard;
    std::array<Region, OptimizerStateLayout::kArrays> arrays;
    Region sums;
    Region full_weights;
    Region full_gradients;
    bool is_masked = false;

    /// Returns where this rank stores the range `some`, which indexes the unsharded weight.
    Region local(Array array, Range some) const {
      return arrays[static_cast<size_t>(array)].words(some.shifted(-shard.begin));
    }
    Region local(Array array) const { return local(array, shard); }
  };
  struct Request {
    Array array = Array::weights;
    ParameterId id = -1;  ///< A negative id ends `with_full_state`.
    Range values;
  };

  void load(ParameterId id);
  std::vector<ParameterId> ids_in(int unit) const;
  /// All-to-all exchange, including this rank. Sends `outgoing(rank)` to each rank, and stores or
  /// adds the data from that rank in `incoming(rank)`.
  void exchange(int device, const std::function<Region(int)>& outgoing,
                const std::function<Region(int)>& incoming, bool adds);
  void send(int device, const Region& from, int rank);
  /// Visits the region's words in chunks, and passes a staging buffer of each chunk's size.
  void for_each_chunk(const Region& region,
                      const std::function<void(Range, std::span<float>)>& visit);

  Executor& executor_;
  DeviceSet& devices_;
  Transport& ranks_;
  int fsdp_world_size_;
  std::map<ParameterId, Entry> entries_;
  std::vector<float> staging_;
  std::vector<float> addend_;
};

}  // namespace shardfit::train
