// Loads weights from the checkpoint onto devices, converting or quantizing them on the way.
#pragma once

#include <memory>
#include <span>

#include "base/thread_pool.h"
#include "plan/memory/staging.h"
#include "runtime/arena.h"
#include "runtime/weight_files.h"
#include "shardfit/reporter.h"

namespace shardfit {

/// Copies each weight to where the plan places it. Quantized weights are validated, including those
/// that are later streamed from the checkpoint. Loading works in rounds: every worker converts one
/// row block, and then the calling thread uploads the blocks. The host therefore holds no more than
/// `Staging` counts.
class Loader {
 public:
  Loader(const Graph& model, int threads, WeightFiles& files, Reporter reporter);
  ~Loader();

  /// Fills each arena's weights and the spill file. Skips the experts that stay on disk.
  void load(std::span<const std::unique_ptr<Device>> devices, std::span<const Arena> arenas);
  /// Validates one expert that stays on disk, or converts it into the spill file.
  void prepare_expert(std::span<const ParameterId> parameters, int64_t expert);

 private:
  struct Delivery;
  struct Piece;

  void deliver(Delivery delivery);
  void advance(uint64_t bytes);
  void read_directly(const Delivery& delivery);
  void stage(const std::shared_ptr<Delivery>& delivery);
  void finish_round();
  void fill(Piece& piece) const;
  void send(const Piece& piece);
  void upload(const Delivery& delivery, Range rows, std::span<const std::byte> packed);

  const Graph& model_;
  WeightFiles& files_;
  Reporter reporter_;
  Staging staging_;
  std::vector<Piece> pieces_;
  size_t queued_ = 0;
  ThreadPool pool_;
  Progress progress_{"Loading"};
};

/// Throws if an unquantized weight has NaN or infinity. Loading does not check those weights.
void check_plain_weights(const Graph& model, const WeightFiles& files);

}  // namespace shardfit
