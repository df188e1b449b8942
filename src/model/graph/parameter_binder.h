// Creates the parameters of a graph from the tensors of a checkpoint.

#pragma once

#include <optional>
#include <string>
#include <vector>

#include "model/graph/graph.h"
#include "model/graph/tensor_finder.h"

namespace shardfit {

struct LinearParameters {
  ParameterId weight = 0;
  std::optional<ParameterId> bias;

  std::vector<ParameterId> ids() const {
    return bias ? std::vector{weight, *bias} : std::vector{weight};
  }
};

/// This class takes module and tensor names as transformers has them after loading.
class ParameterBinder {
 public:
  /// New parameters are appended to `parameters`.
  ParameterBinder(const ModelConfig& config, const Checkpoint& checkpoint,
                  std::vector<Parameter>& parameters)
      : config_(config), finder_(config, checkpoint), parameters_(parameters) {}

  /// Binds a tensor that checkpoints never quantize.
  ParameterId plain(const std::string& name, const Dimensions& dimensions) {
    return add(name, dimensions, {finder_.plain(name, dimensions)});
  }
  ParameterId embedding_weight(const std::string& module, const Dimensions& dimensions) {
    return add(module + ".weight", dimensions, {finder_.embedding_weight(module, dimensions)});
  }
  /// Returns the same parameter twice if the weights are tied.
  std::pair<ParameterId, ParameterId> embedding_and_lm_head(const std::string& embedding,
                                                            const std::string& head,
                                                            const Reporter& reporter);
  LinearParameters linear(const std::string& module, const LinearShape& shape) {
    return add_linear(module, shape, {finder_.linear(module, shape)});
  }

  /// One of the modules within a fused module, such as `q_proj` in `qkv_proj`.
  struct Part {
    std::string module;
    Dimension outputs;
  };
  /// Splits a fused module into its parts. The outputs of `shape` are those of all parts, in order.
  std::vector<LinearParameters> fused(const std::string& module, const LinearShape& shape,
                                      const std::vector<Part>& parts);

  /// Binds the kernel of a depthwise convolution. `parts` divides the channels, and each part
  /// becomes one parameter.
  std::vector<ParameterId> conv_weights(const std::string& module, int64_t kernel_size,
                                        const std::vector<Part>& parts);
  /// Returns the experts' gate, up and down projections, from any storage layout. If the rows of
  /// gate and up are interleaved, those two are returned as one projection.
  std::vector<LinearParameters> experts(const std::string& module, const LayerConfig& layer);

  /// Returns how the checkpoint quantizes the KV cache, if it does. `which` is "k" or "v".
  std::optional<FakeQuantRule> kv_cache_rule(const std::string& attention,
                                             const std::string& which);

  std::vector<UnusedModule> unused_modules() const { return finder_.unused_modules(); }

 private:
  std::vector<LinearParameters> stored_experts(const std::string& module, const LayerConfig& layer);
  std::vector<LinearParameters> fused_experts(const std::string& module, int64_t count,
                                              const LinearShape& in, const LinearShape& out);

  // In these functions, `sources` has one entry for each expert, or a single entry outside an MoE.
  ParameterId add(const std::string& name, const Dimensions& dimensions,
                  std::vector<StoredWeight> sources);
  FakeQuantRule add_rule(const std::string& stem, std::vector<StoredFakeQuant> sources);
  LinearParameters add_linear(const std::string& module, const LinearShape& shape,
                              std::vector<StoredLinear> sources);

  const ModelConfig& config_;
  TensorFinder finder_;
  std::vector<Parameter>& parameters_;
};

}  // namespace shardfit
