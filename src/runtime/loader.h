#pragma once

#include <memory>
#include <span>

#include "base/thread_pool.h"
#include "plan/staging.h"
#include "runtime/arena.h"
#include "runtime/weight_files.h"
#include "shardfit/reporter.h"

namespace shardfit {

/// Brings weights to where the plan has them. Quantized ones are checked on the way, also those
/// that stay in the checkpoint. It works in rounds: every worker fills a piece, then the caller's
/// thread sends them on, so the host holds no more than `Staging` counts.
class Loader {
 public:
  Loader(const Description& model, int threads, WeightFiles& files, Reporter reporter);
  ~Loader();

  /// Fills each arena's weights, and the spill file. It leaves out the experts on disk.
  void load(std::span<const std::unique_ptr<Device>> devices, std::span<const Arena> arenas);
  /// Checks or spills one of those.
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

  const Description& model_;
  WeightFiles& files_;
  Reporter reporter_;
  Staging staging_;
  std::vector<Piece> pieces_;
  size_t queued_ = 0;
  ThreadPool pool_;
  Progress progress_{"Loading"};
};

/// Looks for NaN and infinity in the weights that are not quantized, which loading does not check.
void check_plain_weights(const Description& model, const WeightFiles& files);

}  // namespace shardfit
