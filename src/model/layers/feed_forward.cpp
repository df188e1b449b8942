// Builds the MLP or MoE sublayer of a transformer block.

#include <cmath>

#include "model/layers/sublayers.h"

namespace shardfit {
namespace {

class FeedForwardBuilder {
 public:
  FeedForwardBuilder(GraphBuilder& builder, const std::string& block, const LayerConfig& layer)
      : builder_(builder),
        config_(builder.config()),
        names_(config_.names),
        block_(block),
        layer_(layer) {}

  ActivationId build(ActivationId x, ActivationId residual) {
    const ActivationId normed = builder_.norm(in(names_.mlp_norm), x);
    ActivationId branch = 0;
    if (layer_.experts == 0) {
      branch = mlp(in("mlp"), normed, layer_.ffn);
    } else if (config_.shared_mlp == SharedMlp::parallel) {
      branch = parallel_mlp_and_moe(x, normed);
    } else {
      // The shared expert is added first, so its output need not be sent to the experts' device.
      if (layer_.dense_ffn > 0) {
        residual = builder_.sum(in("mlp.with_shared"), {residual, shared_expert(normed)});
      }
      branch = experts(in("mlp.experts"), normed, select_experts(normed));
    }
    if (!names_.norm_after_mlp.empty()) branch = builder_.norm(in(names_.norm_after_mlp), branch);
    return builder_.sum(in("fed"), {residual, branch});
  }

 private:
  std::string in(const std::string& child) const { return block_ + "." + child; }

  ActivationId mlp(const std::string& module, ActivationId x, int64_t width) {
    const Dimension ffn{Axis::ffn, width};
    const std::string up = module + "." + names_.up;
    if (config_.gate == Epilogue::none) {
      x = builder_.linear(up, x, ffn, builder_.hidden(), layer_.mlp_bias);
      const node::Kind gelu =
          config_.exact_gelu ? node::Kind(node::ExactGelu{}) : node::Unary{{UnaryOp::Kind::gelu}};
      x = builder_.add_same_width(gelu, module + ".activated", {x});
    } else {
      const std::vector<ActivationId> gate_and_up = builder_.projections(
          names_.fused_gate_up.empty() ? "" : module + "." + names_.fused_gate_up, x,
          layer_.mlp_bias, {{module + ".gate_proj", ffn}, {up, ffn}});
      x = builder_.add_same_width(node::Gate{config_.gate}, module + ".gated", gate_and_up);
    }
    return builder_.linear(module + "." + names_.down, x, builder_.hidden(), ffn, layer_.mlp_bias);
  }

  ActivationId shared_expert(ActivationId x) {
    const std::string module = in("mlp." + names_.shared_mlp);
    const ActivationId branch = mlp(module, x, layer_.dense_ffn);
    if (config_.shared_mlp != SharedMlp::gated) return branch;
    const ActivationId gate = builder_.router(module + "_gate", x, {Axis::other, 1});
    return builder_.add_same_width(node::SigmoidGate{}, module, {gate, branch});
  }

  ActivationId route(const std::string& router, ActivationId scores) {
    return builder_.add(node::Route{config_.routing}, router + ".choices",
                        2 * config_.routing.top_k, {scores});
  }

  ActivationId select_experts(ActivationId x) {
    const std::string router = in("mlp." + names_.router);
    const Dimension all{Axis::expert, layer_.experts};
    const ActivationId scores = builder_.router(router, x, all, layer_.mlp_bias);
    if (!config_.grouping) return route(router, scores);
    const ActivationId ranked =
        builder_.add_same_width(node::GroupedTopK{*config_.grouping}, router + ".ranked", {scores},
                                {builder_.buffer(router + ".e_score_correction_bias", all)});
    const ActivationId routed = route(router, ranked);
    return builder_.add(node::RouterWeights{config_.router_weights}, router + ".weighed",
                        builder_.width(routed), {routed, scores});
  }

  ActivationId parallel_mlp_and_moe(ActivationId x, ActivationId normed) {
    const ActivationId dense =
        builder_.norm(in(names_.norm_after_mlp + "_1"), mlp(in("mlp"), normed, layer_.dense_ffn));

    const std::string router = in(names_.router);
    const Dimension all{Axis::expert, layer_.experts};
    ActivationId scores =
        builder_.add_same_width(node::Norm{config_.norm}, router + ".norm", {x},
                                {builder_.binder().plain(router + ".scale", {builder_.hidden()})});
    scores = builder_.scale(builder_.router(router + ".proj", scores, all),
                            1 / std::sqrt(static_cast<float>(config_.hidden)));
    const ActivationId routed =
        builder_.add_same_width(node::RouterWeights{}, router + ".weighed", {route(router, scores)},
                                {builder_.binder().plain(router + ".per_expert_scale", {all})});

    ActivationId sparse =
        experts(in("experts"), builder_.norm(in(names_.mlp_norm + "_2"), x), routed);
    sparse = builder_.norm(in(names_.norm_after_mlp + "_2"), sparse);
    return builder_.sum(in("both"), {dense, sparse});
  }

  ActivationId experts(const std::string& module, ActivationId x, ActivationId routed) {
    builder_.graph().units.push_back({module});
    node::MoeFfn kind{.gating = config_.gating};
    std::vector<ParameterId> parameters;
    for (const LinearParameters& projection : builder_.binder().experts(module, layer_)) {
      kind.projections.push_back({projection.weight, projection.bias});
      for (const ParameterId id : projection.ids()) parameters.push_back(id);
    }
    const ActivationId expert_outputs = builder_.add(
        kind, module + ".each", config_.routing.top_k * config_.hidden, {x, routed}, parameters);
    return builder_.add(node::MoeCombine{}, module, config_.hidden, {expert_outputs, routed});
  }

  GraphBuilder& builder_;
  const ModelConfig& config_;
  const ModuleNames& names_;
  const std::string& block_;
  const LayerConfig& layer_;
};

}  // namespace

ActivationId feed_forward(GraphBuilder& builder, const std::string& block, ActivationId x,
                          ActivationId residual, const LayerConfig& layer) {
  return FeedForwardBuilder(builder, block, layer).build(x, residual);
}

}  // namespace shardfit
