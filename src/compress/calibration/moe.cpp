#include "compress/calibration/moe.h"

namespace shardfit {
namespace {

constexpr int64_t kExpertChunkTokens = 64;

struct RoutedToken {
  int64_t token = 0;
  float weight = 0;
};

std::vector<std::vector<RoutedToken>> tokens_by_expert(const ActivationStore& routing,
                                                       int64_t experts) {
  std::vector<std::vector<RoutedToken>> routed(experts);
  std::vector<float> row(routing.width());
  for (int64_t token = 0; token < routing.tokens(); ++token) {
    routing.read(token, row);
    for (size_t i = 0; i < row.size(); i += 2)
      routed.at(static_cast<size_t>(row[i])).push_back({token, row[i + 1]});
  }
  return routed;
}

struct ExpertProjection {
  std::vector<float> weight;
  std::vector<float> bias;
};

/// Computes the input of one expert's down projection from its gate and up projections.
std::vector<float> gated_outputs(std::span<const ExpertProjection> gate_up, const GluParams& gating,
                                 std::span<const float> inputs, int64_t hidden, int64_t ffn,
                                 const CalibrationContext& ctx) {
  const int64_t tokens = std::ssize(inputs) / hidden;
  std::vector<std::vector<float>> outputs(gate_up.size());
  ctx.parallel_for(std::ssize(gate_up), [&](int64_t index) {
    const ExpertProjection& part = gate_up[index];
    const int64_t width = std::ssize(part.weight) / hidden;
    std::vector<float>& output = outputs[index];
    output.resize(tokens * width);
    for (int64_t token = 0; token < tokens; ++token)
      std::ranges::copy(part.bias, &output[token * width]);
    blas::add_gemm_nt({tokens, width, hidden}, 1, {inputs.data(), hidden},
                      {part.weight.data(), hidden}, {output.data(), width});
  });
  std::vector<float> gated(tokens * ffn);
  ctx.env.kernels->gate(gating, outputs.front().data(),
                        gate_up.size() == 1 ? nullptr : outputs.back().data(), gated.data(),
                        tokens * ffn);
  return gated;
}

/// Feeds `transform(rows)` to `observer` for the routed tokens, one chunk at a time.
template <typename Transform>
void observe(std::span<const RoutedToken> routed, const ActivationStore& inputs,
             InputObserver& observer, const Transform& transform) {
  for_each_fragment(routed.size(), kExpertChunkTokens, [&](uint64_t first, uint64_t count) {
    std::vector<float> rows(count * inputs.width());
    std::vector<float> weights(count);
    for (size_t i = 0; i < count; ++i) {
      weights[i] = routed[first + i].weight;
      inputs.read(routed[first + i].token,
                  std::span(rows).subspan(i * inputs.width(), inputs.width()));
    }
    observer.add(transform(std::move(rows)), weights);
  });
}

}  // namespace

void compress_experts(const Graph& model, const Node& node, const ActivationStores& stores,
                      BlockWeights& weights, LayerCompressor& compressor,
                      const CalibrationContext& ctx) {
  const auto& kind = std::get<node::MoeFfn>(node.kind);
  const Node* const layers[] = {&node};
  std::vector<ParameterId> gate_up_ids = weight_ids_of(layers);
  const ParameterId down[] = {gate_up_ids.back()};
  gate_up_ids.pop_back();
  const ActivationStore& inputs = stores.at(node.inputs[0]);
  const int64_t ffn = model.parameters[down[0]].matrix.columns;
  const auto routed =
      tokens_by_expert(stores.at(node.inputs[1]), model.parameters[down[0]].count());

  const auto compress_all = [&](std::span<const ParameterId> ids, int64_t width, const auto& feed) {
    bool wants_hessian = false;
    for (int64_t expert = 0; expert < std::ssize(routed); ++expert)
      wants_hessian |= LayerCompressor::wants_hessian(weights.entries_of(ids, expert));
    InputObserver observer(width, wants_hessian, ctx);
    float absmax = 0;
    for (int64_t expert = 0; expert < std::ssize(routed); ++expert) {
      feed(expert, observer);
      const std::vector<WeightEntry*> entries = weights.entries_of(ids, expert);
      InputStatistics stats = observer.finish(entries.front()->name);
      compressor.compress(entries, stats, {});
      absmax = std::max(absmax, std::ranges::max(stats.absmax));
    }
    // An expert that received no tokens takes the largest input range of the other experts.
    for (int64_t expert = 0; expert < std::ssize(routed); ++expert) {
      for (WeightEntry* entry : weights.entries_of(ids, expert)) {
        if (entry->input_absmax == 0) entry->input_absmax = absmax;
      }
    }
  };
  compress_all(gate_up_ids, inputs.width(), [&](int64_t expert, InputObserver& observer) {
    observe(routed[expert], inputs, observer, [](std::vector<float> rows) { return rows; });
  });
  compress_all(down, ffn, [&](int64_t expert, InputObserver& observer) {
    std::vector<ExpertProjection> gate_up;
    for (const auto& part : std::span(kind.projections).first(gate_up_ids.size())) {
      gate_up.push_back({weights.current(part.weight, expert),
                         part.bias ? weights.current(*part.bias, expert) : std::vector<float>()});
    }
    observe(routed[expert], inputs, observer, [&](const std::vector<float>& rows) {
      return gated_outputs(gate_up, kind.gating, rows, inputs.width(), ffn, ctx);
    });
  });
}

}  // namespace shardfit
