#pragma once

#include <span>
#include <string>
#include <vector>

#include "device/sampling.h"
#include "runtime/call_inputs.h"

namespace shardfit {

/// The hidden states that one device has after the embedding, a block or the final norm.
struct BlockOutput {
  std::string module;
  std::string device;
  bool has_experts = false;
  std::vector<float> values;
};

/// A loaded model, whether one thread runs it or several ranks do.
class Runner {
 public:
  virtual ~Runner() = default;

  virtual const Description& model() const = 0;
  virtual const Sizing& sizing() const = 0;
  virtual Sequences& sequences() = 0;

  /// Feeds up to `chunk_tokens` tokens of any sequences, so prefill and decode mix.
  virtual void forward(std::span<const BatchToken> tokens) = 0;
  /// The logits of the last call's `output`th wanted token, valid until the next call of either
  /// function. The head runs a window at a time, so asking in rising order is cheapest.
  /// Under `Precautions::checks`, this and `pick` throw a FaultError rather than vouch for a doubt.
  virtual std::span<float> logits(int64_t output) = 0;

  /// Whether the device that has the logits can `pick` from them, so that they need not travel.
  virtual bool can_pick() const = 0;
  /// As `Picker::pick`. It uses up that output's logits.
  virtual Pick pick(int64_t output, const Sampling& sampling, std::span<const TokenId> penalized,
                    double uniform) = 0;

  /// Under `Precautions::traces`, what the calls since the last one of these have left, by rank.
  virtual std::vector<BlockOutput> take_trace() = 0;

  /// Reads the weights once, from where a decode step gets them, and returns how many bytes that
  /// was.
  virtual uint64_t scan_weights() = 0;
  /// What forward calls have read from files so far.
  virtual uint64_t disk_bytes() = 0;
  /// Reads the files again for a weight that is NaN or infinite, and throws an InputError for it.
  virtual void check_weights() const = 0;
};

}  // namespace shardfit
