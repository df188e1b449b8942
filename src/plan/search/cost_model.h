// The cost model, which predicts how long a placement takes so that the search can pick the
// fastest.
#pragma once

#include <vector>

#include "plan/hardware.h"
#include "plan/placement.h"

namespace shardfit {

/// The links from one rank to the ranks that it exchanges activations with.
struct RankLinks {
  int group_size = 1;
  LinkSpeed group;       ///< The slowest link within the rank's all-reduce group.
  LinkSpeed next_stage;  ///< The link to the next pipeline stage.
};

/// Predicted times in seconds.
struct Timing {
  /// `CostModel::request_seconds`, divided by the number of prompt and generated tokens.
  double request = 0;
  double token = 0;          ///< Per decoded token. The tokens of all sequences in the batch count.
  double drafted_token = 0;  ///< The same, if the plan's substitutes draft.
  double step = 0;           ///< A forward call with one token.
  double extra_token = 0;    ///< What each of the next few tokens adds to that call.
  double draft_step = 0;     ///< A forward call with one token and the substitutes.
  double load = 0;           ///< Making the substitutes.

  template <typename Merge>
  Timing merged(Timing other, const Merge& merge) const {
    for (double Timing::*time :
         {&Timing::request, &Timing::token, &Timing::drafted_token, &Timing::step,
          &Timing::extra_token, &Timing::draft_step, &Timing::load})
      other.*time = merge(this->*time, other.*time);
    return other;
  }
};

/// Returns the time per token at the best draft length. A step takes `step`, plus `per_draft` for
/// each drafted token. Each is accepted with the probability `acceptance`.
double time_per_drafted_token(double step, double per_draft, double acceptance, int64_t max_drafts);

/// Returns the time to quantize the weights that are quantized on load.
double quantizing_seconds(const Graph& model, int threads);

/// Predicts the time of forward calls. The time of a placement unit is weight bytes / memory
/// bandwidth + FLOPs / FLOP rate. Offloaded weights add their transfer time, which a GPU overlaps
/// with compute. Copies between devices and communication between ranks add time too. Attention
/// over the KV cache is not modeled.
class CostModel {
 public:
  CostModel(const Graph& model, const Hardware& hardware, const RankLinks& links = {});

  /// Returns the time to serve a full batch of typical requests. Each has 512 prompt tokens and 256
  /// generated tokens, or fewer if the context is shorter. `--device-map auto` minimizes this time.
  /// In training, it is the time of one batch.
  double request_seconds(const Placement& placement) const;
  Timing timing(const Placement& placement) const;
  /// Returns the weight bytes that one decode step reads, not counting embedding rows.
  double decode_step_bytes(int64_t batch) const;
  /// Returns the fewest tokens for which a forward call is faster on the prefill devices than on
  /// the decode devices.
  int64_t least_prefill_tokens(const Placement& placement) const;

 private:
  struct UnitWork {
    double bytes = 0;             ///< Weight bytes that one token reads.
    double substitute_bytes = 0;  ///< The same in a draft.
    double parameters = 0;        ///< Number of parameters that are active for one token.
    double carried_bytes = 0;     ///< Bytes per token received from the previous unit.
    double carried_count = 0;
    bool is_embedding = false;
    double expert_bytes = 0;  ///< Weight bytes of all the unit's experts.
    double experts = 0;
    double comm_latency = 0;
    double comm_seconds = 0;  ///< Communication time per token.

    double bytes_for(double tokens) const;
  };

  double fetch_seconds(const Placement& placement, const UnitPlacement& unit_placement,
                       int device_index, double bytes, double reads) const;
  double miss_rate(const Placement& placement, Phase phase, int device_index) const;
  double forward_seconds(const Placement& placement, Phase phase, int64_t tokens,
                         int64_t outputs) const;
  double seconds_in_chunks(const Placement& placement, int64_t tokens, int64_t outputs) const;
  double extra_token_seconds(const Placement& placement) const;
  double drafted_step_seconds(const Placement& placement) const;
  double substitute_load_seconds(const Placement& placement) const;
  double training_seconds(const Placement& placement) const;

  const Hardware& hardware_;
  bool has_lm_head_;
  bool is_full_finetune_;
  std::vector<UnitWork> units_;
};

}  // namespace shardfit
