// Creates the parameters of a graph from the tensors of a checkpoint.

#pragma once

#include <optional>
#include <string>
#include <vector>

#include "model/description.h"
#include "model/tensor_finder.h"

namespace shardfit {

struct LinearParameters {
  ParameterId weight = 0;
  std::optional<ParameterId> bias;

  std::vector<ParameterId> ids() const {
    return bias ? std::vector{weight, *bias} : std::vector{weight};
  }
};

/// All names that this class takes are the names that transformers uses in memory.
class ParameterBinder {
 public:
  /// New parameters are appended to `parameters`.
  ParameterBinder(const Spec& spec, const Checkpoint& checkpoint,
                  std::vector<Parameter>& parameters);

  /// Binds a tensor that checkpoints never quantize.
  ParameterId plain(const std::string& name, const Dimensions& dimensions);
  ParameterId table(const std::string& module, const Dimensions& dimensions);
  /// Returns the same parameter twice if the weights are tied.
  std::pair<ParameterId, ParameterId> embedding_and_head(const std::string& embedding,
                                                         const std::string& head,
                                                         const Reporter& reporter);
  LinearParameters linear(const std::string& module, const LinearShape& shape);

  /// One of the modules within a fused module, such as `q_proj` in `qkv_proj`.
  struct Part {
    std::string module;
    Dimension outputs;
  };
  /// Splits a fused module into its parts. The outputs of `shape` are those of all parts, in order.
  std::vector<LinearParameters> fused(const std::string& module, const LinearShape& shape,
                                      const std::vector<Part>& parts);

  /// Binds the kernel of a depthwise convolution, as one parameter for the channels of each part.
  std::vector<ParameterId> taps(const std::string& module, int64_t count,
                                const std::vector<Part>& parts);
  /// Returns gate, up and down, however they are stored. There are only two projections if the rows
  /// of gate and up are interleaved.
  std::vector<LinearParameters> experts(const std::string& module, const LayerSpec& layer);

  /// Returns how the checkpoint quantizes the KV cache, if it does. `which` is "k" or "v".
  std::optional<RoundingRule> cache_rule(const std::string& attention, const std::string& which);

  std::vector<IdleModule> leftovers() const { return finder_.leftovers(); }

 private:
  std::vector<LinearParameters> stored_experts(const std::string& module, const LayerSpec& layer);
  std::vector<LinearParameters> fused_experts(const std::string& module, int64_t count,
                                              const LinearShape& in, const LinearShape& out);

  // These functions take one source, or one source for each expert.
  ParameterId add(const std::string& name, const Dimensions& dimensions,
                  std::vector<StoredWeight> sources);
  RoundingRule add_rule(const std::string& stem, std::vector<StoredRule> sources);
  LinearParameters add_linear(const std::string& module, const LinearShape& shape,
                              std::vector<StoredLinear> sources);

  const Spec& spec_;
  TensorFinder finder_;
  std::vector<Parameter>& parameters_;
};

}  // namespace shardfit
