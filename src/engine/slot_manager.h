// Gives running requests their slots and pages in the KV pool.
#pragma once

#include <memory>
#include <span>
#include <vector>

#include "engine/request.h"

namespace shardfit {

/// A cached prefix is not computed again. If the pool runs out of pages, the newest request is
/// preempted: it gives up its pages, and later computes again whatever is no longer cached.
class SlotManager {
 public:
  using Requests = std::span<const std::unique_ptr<RunningRequest>>;

  explicit SlotManager(const Engine& engine);

  /// Fills `ready` with the requests that can run in this step. Each has pages for all its tokens.
  /// `requests` is in order of arrival, and has at most one entry for each slot.
  void assign(Requests requests, std::vector<RunningRequest*>& ready);

 private:
  KvPool& kv_pool() const { return engine_.runner().kv_pool(); }
  bool is_taken(SlotId id) const;
  std::span<const TokenId> reusable_part(const RunningRequest& request) const;
  bool should_wait(const RunningRequest& request) const;
  SlotId slot_with_prefix(const RunningRequest& request) const;
  bool reserve(SlotId id, int64_t length) const;
  bool start(RunningRequest& request) const;
  void preempt_newest() const;

  Engine engine_;
  Requests requests_;
  std::vector<int64_t> last_used_;  // The step at which each slot was last used.
  int64_t steps_ = 0;
};

}  // namespace shardfit
