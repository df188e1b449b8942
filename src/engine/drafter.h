// The drafters of speculative decoding, which guess the next tokens so that the model can check
// several in one forward call.
#pragma once

#include <memory>
#include <span>

#include "engine/request.h"

namespace shardfit {

/// A drafter cannot change the text. The model samples every token itself, and a draft only counts
/// if it equals that sample.
class Drafter {
 public:
  virtual ~Drafter() = default;

  /// Offers tokens to each request for as long as it `wants_draft`.
  virtual void draft(std::span<RunningRequest* const> requests, Sampler& sampler) = 0;

  /// If this is true, every token of a forward call must be one of its outputs.
  virtual bool reads_hidden_states() const { return false; }
  /// Reports that the model has just computed these positions, as the outputs from `first_output`.
  virtual void observe(RunningRequest& /*request*/, Range /*positions*/, int64_t /*first_output*/) {
  }
};

/// Returns the drafter that the engine's plan names, or null if the plan has none.
std::unique_ptr<Drafter> make_drafter(const Engine& engine);

}  // namespace shardfit
