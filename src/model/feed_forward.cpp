#include "model/feed_forward.h"

#include <cmath>

namespace shardfit {
namespace {

class FeedForward {
 public:
  FeedForward(StepWriter& writer, const std::string& block, const LayerSpec& layer)
      : writer_(writer), spec_(writer.spec()), names_(spec_.names), block_(block), layer_(layer) {}

  ValueId write(ValueId x) {
    const ValueId normed = writer_.norm(in(names_.mlp_norm), x);
    ValueId change = 0;
    if (layer_.experts == 0) {
      change = mlp(in("mlp"), normed, layer_.ffn);
    } else if (spec_.shared_mlp == SharedMlp::parallel) {
      change = in_parallel(x, normed);
    } else {
      // The shared expert is added first, so its output need not be sent to the experts' device.
      if (layer_.dense_ffn > 0)
        x = writer_.map(step::Add{}, in("mlp.with_shared"), {x, shared(normed)});
      change = experts(in("mlp.experts"), normed, choices(normed));
    }
    if (!names_.norm_after_mlp.empty()) change = writer_.norm(in(names_.norm_after_mlp), change);
    return writer_.map(step::Add{}, in("fed"), {x, change});
  }

 private:
  std::string in(const std::string& child) const { return block_ + "." + child; }

  ValueId mlp(const std::string& module, ValueId x, int64_t width) {
    const Dimension ffn{Axis::ffn, width};
    const std::string up = module + "." + names_.up;
    if (spec_.gate == Epilogue::none) {
      x = writer_.linear(up, x, ffn, writer_.hidden(), layer_.mlp_bias);
      x = writer_.map(step::Activate{{UnaryOp::Kind::gelu}}, module + ".activated", {x});
    } else {
      const std::vector<ValueId> gate_and_up = writer_.projections(
          names_.fused_gate_up.empty() ? "" : module + "." + names_.fused_gate_up, x,
          layer_.mlp_bias, {{module + ".gate_proj", ffn}, {up, ffn}});
      x = writer_.map(step::Gate{spec_.gate}, module + ".gated", gate_and_up);
    }
    return writer_.linear(module + "." + names_.down, x, writer_.hidden(), ffn, layer_.mlp_bias);
  }

  ValueId shared(ValueId x) {
    const std::string module = in("mlp." + names_.shared_mlp);
    const ValueId change = mlp(module, x, layer_.dense_ffn);
    if (spec_.shared_mlp != SharedMlp::gated) return change;
    const ValueId gate = writer_.router(module + "_gate", x, {Axis::other, 1});
    return writer_.map(step::SigmoidGate{}, module, {gate, change});
  }

  ValueId route(const std::string& router, ValueId scores) {
    return writer_.add(step::Route{spec_.routing}, router + ".choices", 2 * spec_.routing.top_k,
                       {scores});
  }

  ValueId choices(ValueId x) {
    const std::string router = in("mlp." + names_.router);
    const Dimension all{Axis::expert, layer_.experts};
    const ValueId scores = writer_.router(router, x, all, layer_.mlp_bias);
    if (!spec_.grouping) return route(router, scores);
    const ValueId ranked =
        writer_.map(step::RankExperts{*spec_.grouping}, router + ".ranked", {scores},
                    {writer_.buffer(router + ".e_score_correction_bias", all)});
    const ValueId chosen = route(router, ranked);
    return writer_.add(step::Reweigh{spec_.reweighing}, router + ".weighed", writer_.width(chosen),
                       {chosen, scores});
  }

  ValueId in_parallel(ValueId x, ValueId normed) {
    const ValueId dense =
        writer_.norm(in(names_.norm_after_mlp + "_1"), mlp(in("mlp"), normed, layer_.dense_ffn));

    const std::string router = in(names_.router);
    const Dimension all{Axis::expert, layer_.experts};
    ValueId scores = writer_.map(step::Norm{spec_.norm}, router + ".norm", {x},
                                 {writer_.binder().plain(router + ".scale", {writer_.hidden()})});
    scores = writer_.scale(writer_.router(router + ".proj", scores, all),
                           1 / std::sqrt(static_cast<float>(spec_.hidden)));
    const ValueId chosen =
        writer_.map(step::Reweigh{}, router + ".weighed", {route(router, scores)},
                    {writer_.binder().plain(router + ".per_expert_scale", {all})});

    ValueId sparse = experts(in("experts"), writer_.norm(in(names_.mlp_norm + "_2"), x), chosen);
    sparse = writer_.norm(in(names_.norm_after_mlp + "_2"), sparse);
    return writer_.map(step::Add{}, in("both"), {dense, sparse});
  }

  ValueId experts(const std::string& module, ValueId x, ValueId chosen) {
    writer_.model().units.push_back({module});
    step::Experts kind{.gating = spec_.gating};
    std::vector<ParameterId> parameters;
    for (const LinearParameters& projection : writer_.binder().experts(module, layer_)) {
      kind.projections.push_back({projection.weight, projection.bias});
      for (const ParameterId id : projection.ids()) parameters.push_back(id);
    }
    const ValueId each = writer_.add(kind, module + ".each", spec_.routing.top_k * spec_.hidden,
                                     {x, chosen}, parameters);
    return writer_.add(step::Mix{}, module, spec_.hidden, {each, chosen});
  }

  StepWriter& writer_;
  const Spec& spec_;
  const ModuleNames& names_;
  const std::string& block_;
  const LayerSpec& layer_;
};

}  // namespace

ValueId feed_forward(StepWriter& writer, const std::string& block, ValueId x,
                     const LayerSpec& layer) {
  return FeedForward(writer, block, layer).write(x);
}

}  // namespace shardfit
