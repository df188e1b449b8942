// The interface through which the engine runs a loaded model.
#pragma once

#include <span>
#include <string>
#include <vector>

#include "device/sampling.h"
#include "runtime/forward_batch.h"

namespace shardfit {

/// The hidden states on one device after the embedding, a decoder block or the final norm.
struct BlockOutput {
  std::string module;
  std::string device;
  bool has_experts = false;
  std::vector<float> values;
};

/// A loaded model, on one rank or on several.
class Runner {
 public:
  virtual ~Runner() = default;

  virtual const Graph& model() const = 0;
  virtual const RuntimeConfig& runtime_config() const = 0;
  virtual KvPool& kv_pool() = 0;

  /// Runs up to `chunk_tokens` tokens from any slots, so one call can mix prefill and decode.
  /// `WeightSet::substitute` needs a plan with substitutes. It writes approximate KV entries, which
  /// the caller must roll back.
  virtual void forward_with(WeightSet weights, std::span<const BatchToken> tokens) = 0;
  void forward(std::span<const BatchToken> tokens) { forward_with(WeightSet::exact, tokens); }
  /// Returns one token's logits from the last batch. `output` is an index among the tokens that
  /// have `wants_logits`. The logits are valid until the next call to `forward` or `logits`. The LM
  /// head runs on several consecutive outputs at a time, so it is cheapest to ask in ascending
  /// order. With `CheckConfig::enabled`, this function and `sample` throw a FaultError if a check
  /// fails.
  virtual std::span<float> logits(int64_t output) = 0;
  /// Copies the LM head's input for each of `outputs` into the rows of `to`.
  virtual void read_hidden_states(Range outputs, std::span<float> to) = 0;

  /// Returns whether the device that has the logits can sample, which avoids downloading them.
  virtual bool can_sample() const = 0;
  /// Samples on the device with its `DeviceSampler`. This overwrites that output's logits.
  virtual SampleResult sample(int64_t output, const Sampling& sampling,
                              std::span<const TokenId> penalized, double uniform) = 0;

  /// Returns and clears the recorded block outputs, ordered by rank. Needs
  /// `CheckConfig::record_traces`.
  virtual std::vector<BlockOutput> take_trace() = 0;

  /// Reads all weights once, as a decode step would, to measure bandwidth. Returns the bytes read.
  virtual uint64_t scan_weights() = 0;
  /// Returns the bytes that forward calls have read from files so far.
  virtual uint64_t disk_bytes() = 0;
  /// Reads the checkpoint again, and throws an InputError if a weight has NaN or infinity.
  virtual void check_weights() const = 0;
};

}  // namespace shardfit
