// Loads weights from the checkpoint onto devices, converting or quantizing them on the way.
#pragma once

#include <memory>
#include <span>

#include "base/thread_pool.h"
#include "plan/memory/staging.h"
#include "runtime/weight_store.h"
#include "shardfit/reporter.h"

namespace shardfit {

/// Copies each weight to where the plan places it. Quantized weights are validated, including those
/// that are later streamed from the checkpoint. Loading works in rounds: every worker converts one
/// row block, and then the calling thread uploads the blocks. Host memory therefore stays within
/// the sizes in `Staging`.
class WeightLoader {
 public:
  WeightLoader(const Graph& model, int threads, WeightStore& store, Reporter reporter);
  ~WeightLoader();

  /// Fills each device's resident weights. Offloaded weights that need converting go to a temporary
  /// file, the spill file. Skips the experts that stay on disk.
  void load(DeviceSet& devices);
  /// Fills each device's substitute weights. The loader's graph must come from `with_substitutes`.
  void load_substitutes(DeviceSet& devices);
  /// Validates one expert that stays on disk, or converts it into the spill file.
  void prepare_expert(std::span<const ParameterId> parameters, int64_t expert);

 private:
  struct LoadJob;
  struct RowBlock;

  void load_all(std::span<const LoadJob> jobs);
  void load_weight(LoadJob job);
  void report_progress(uint64_t bytes);
  void read_directly(const LoadJob& job);
  void load_in_blocks(const std::shared_ptr<LoadJob>& job);
  void finish_round();
  void convert(RowBlock& block) const;
  void store_block(const RowBlock& block);
  void upload(const LoadJob& job, Range rows, std::span<const std::byte> packed);

  const Graph& model_;
  WeightStore& store_;
  Reporter reporter_;
  Staging staging_;
  std::vector<RowBlock> blocks_;
  size_t queued_ = 0;
  ThreadPool pool_;
  Progress progress_{"Loading"};
};

/// Throws if an unquantized weight has NaN or infinity. `WeightLoader` does not check for that.
void check_unquantized_weights(const Graph& model, std::span<const File> files);

}  // namespace shardfit
