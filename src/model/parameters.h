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

/// Turns a checkpoint's tensors into parameters. All names are those in memory.
class ParameterBinder {
 public:
  /// It appends to `parameters`.
  ParameterBinder(const Spec& spec, const Checkpoint& checkpoint,
                  std::vector<Parameter>& parameters);

  /// One that is never quantized.
  ParameterId plain(const std::string& name, const Dimensions& dimensions);
  ParameterId table(const std::string& module, const Dimensions& dimensions);
  /// One parameter twice, if they are tied.
  std::pair<ParameterId, ParameterId> embedding_and_head(const std::string& embedding,
                                                         const std::string& head,
                                                         const Reporter& reporter);
  LinearParameters linear(const std::string& module, const LinearShape& shape);

  /// One of the modules that a fused one stands for.
  struct Part {
    std::string module;
    Dimension outputs;
  };
  /// The outputs of `shape` are those of all parts, in their order.
  std::vector<LinearParameters> fused(const std::string& module, const LinearShape& shape,
                                      const std::vector<Part>& parts);

  /// The taps of a depthwise convolution, for the columns of each part.
  std::vector<ParameterId> taps(const std::string& module, int64_t count,
                                const std::vector<Part>& parts);
  /// Gate, up and down, however they are stored; or two, where the rows of the first two alternate.
  std::vector<LinearParameters> experts(const std::string& module, const LayerSpec& layer);

  /// `which` is "k" or "v".
  std::optional<RoundingRule> cache_rule(const std::string& attention, const std::string& which);

  std::vector<IdleModule> leftovers() const { return finder_.leftovers(); }

 private:
  std::vector<LinearParameters> stored_experts(const std::string& module, const LayerSpec& layer);
  std::vector<LinearParameters> fused_experts(const std::string& module, int64_t count,
                                              const LinearShape& in, const LinearShape& out);

  // These take one source, or one for each expert.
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
