#pragma once

#include <deque>
#include <map>
#include <memory>
#include <span>
#include <vector>

#include "device/blocking.h"
#include "runtime/arena.h"
#include "runtime/guard/courier.h"
#include "runtime/weight_files.h"

namespace shardfit::train {

/// The devices of a placement, with their memory and the frozen weights. The sizes of operations
/// follow each batch, so they are issued as they come and not prepared once.
class Site {
 public:
  /// `model` must outlive this.
  Site(const Description& model, Placement placement, const Rig& rig, std::vector<File> shards,
       const Reporter& reporter);
  Site(const Site&) = delete;
  Site& operator=(const Site&) = delete;
  ~Site();

  const Description& model() const { return model_; }
  const Sizing& sizing() const { return placement_.sizing; }
  const Footprint& footprint() const { return footprint_; }
  std::span<const File> files() const { return files_.files(); }
  int device_of(int unit) const { return placement_.homes[unit].device; }
  /// Those that run any unit.
  const std::vector<int>& runners() const { return runners_; }
  const Arena& arena(int device) const { return arenas_[device]; }

  /// For an operation that has sizes of its own.
  void issue(int device, const Op& operation) { issue(device, operation, launch_.tokens); }
  /// All of its operands have that many `Rows::tokens`.
  void issue(int device, const Op& operation, int64_t rows);
  void fill(int device, const Region& region, float value);
  /// With all that was issued in its queue.
  Device& queued(int device);
  template <typename T>
  void upload(int device, std::span<T> from, const Region& to) {
    upload_now(queued(device), from, to);
  }
  template <typename T>
  void download(int device, const Region& from, std::span<T> to) {
    download_now(queued(device), from, to);
  }
  void transfer(Courier::Way way, const Region& from, const Region& to);

  struct Frozen {
    std::map<ParameterId, Region> weights;
    bool is_gathered = false;  ///< The unit's table has just a row for each token.
  };
  /// Where the unit's device has its frozen weights, until the next call for that device.
  Frozen bring_weights(int unit, std::span<const TokenRecord> tokens);

  /// Waits for all devices.
  void settle();
  /// Does that, and throws a FaultError if a device or a copy cannot be trusted.
  void vouch();
  /// Throws an InputError for a frozen weight that is not finite.
  void check_weights() const;

 private:
  struct Ring {
    size_t slot = 0;
    std::vector<Event> freed;
  };

  void flush();
  void gather(const Home& home, ParameterId id, std::span<const TokenRecord> tokens,
              const Region& to);

  const Description& model_;
  Placement placement_;
  Footprint footprint_;
  WeightFiles files_;
  std::vector<std::unique_ptr<Device>> devices_;
  Courier courier_;
  std::vector<Arena> arenas_;
  std::vector<int> runners_;
  std::map<int, std::unique_ptr<Pin>> pins_;
  std::map<int, Ring> rings_;

  int device_ = 0;
  Launch launch_;
  std::vector<Op> pending_;
  std::deque<std::pair<std::unique_ptr<Program>, Event>> running_;
};

}  // namespace shardfit::train
