#pragma once

#include <vector>

#include "plan/hardware.h"
#include "plan/placement.h"

namespace shardfit {

/// How a rank reaches the others.
struct Wiring {
  int group_size = 1;
  Wire group;   ///< The slowest to the ranks that it sums with.
  Wire onward;  ///< To the next pipeline stage.
};

/// Seconds for one sequence of the batch.
struct Timing {
  double request = 0;  ///< For each token of the request that `auto` minimizes.
  double token = 0;    ///< For a decoded token.
};

/// Predicts time. A forward call takes, for each unit, its bytes over the read speed plus its
/// arithmetic over the device's rate. Weights that come from elsewhere add their way, which a GPU
/// overlaps with its work, and a change of device adds a copy. So does what ranks exchange.
class CostModel {
 public:
  CostModel(const Description& model, const Hardware& hardware, const Wiring& wiring = {});

  /// A request that fills the context, up to 512 tokens of prompt and 256 of answer, in each
  /// sequence of the batch. This is what `auto` minimizes.
  double request_seconds(const Placement& placement) const;
  /// Of one batch of training.
  double training_seconds(const Placement& placement) const;
  double decoded_tokens_per_second(const Placement& placement) const;
  Timing timing(const Placement& placement) const;
  /// The weights that one step of decoding goes through, apart from a few rows of tables.
  double decode_step_bytes(int64_t batch) const;
  /// The fewest tokens that are faster by the prefill devices than by the decode devices.
  int64_t least_prefill_tokens(const Placement& placement) const;

 private:
  struct UnitWork {
    double bytes = 0;          ///< That one token goes through.
    double parameters = 0;     ///< Likewise.
    double carried_bytes = 0;  ///< For each token, from the unit before.
    double carried_values = 0;
    bool is_table = false;
    double expert_bytes = 0;  ///< Of all its experts.
    double experts = 0;
    double wire_latency = 0;
    double wire_seconds = 0;  ///< For each token.

    double bytes_for(double tokens) const;
  };

  double fetch_seconds(const Placement& placement, const Home& home, int runner, double bytes,
                       double reads) const;
  double miss_rate(const Placement& placement, Phase phase, int runner) const;
  double forward_seconds(const Placement& placement, Phase phase, int64_t tokens,
                         int64_t outputs) const;
  double seconds_in_chunks(const Placement& placement, int64_t tokens, int64_t outputs) const;

  const Hardware& hardware_;
  bool has_head_;
  bool trains_in_full_;
  std::vector<UnitWork> units_;
};

}  // namespace shardfit
