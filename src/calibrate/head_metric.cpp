#include "calibrate/head_metric.h"

#include <array>
#include <numeric>

#include "calibrate/statistics.h"

namespace shardfit {
namespace {

template <typename Kind>
const Node& last_step(const Graph& model) {
  const Node* last = nullptr;
  for (const PlacementUnit& unit : model.units) {
    for (const Node& step : unit.nodes)
      last = std::holds_alternative<Kind>(step.kind) ? &step : last;
  }
  return *last;
}

}  // namespace

bool feeds_head(const Leg& leg, const Graph& model) {
  const Node& last = model.units[blocks_of(model).back().end - 1].nodes.back();
  const auto* linear = std::get_if<node::Linear>(&last.kind);
  return leg.layers.size() == 1 && leg.layers.front() == &last && linear != nullptr &&
         linear->epilogue == Epilogue::add;
}

// Only differences between logits matter, so the Hessian is accumulated over the differences
// between the LM head rows of adjacent tokens.
std::optional<Hessian> head_metric(const Graph& model, BlockWeights& weights,
                                   const Samples& samples, const Crew& crew) {
  const Node& norm = last_step<node::Norm>(model);
  const NormParams& form = std::get<node::Norm>(norm.kind).params;
  const std::vector<float> gains = weights.current(norm.parameters.front(), 0);
  const ParameterId head = last_step<node::Linear>(model).parameters.front();
  const auto row_of = [&](TokenId token) {
    std::vector<float> row = weights.original_row(head, token);
    for (size_t i = 0; i < row.size(); ++i) row[i] *= gains[i] + (form.unit_offset ? 1.0F : 0.0F);
    const float mean = std::reduce(row.begin(), row.end()) / static_cast<float>(row.size());
    for (float& value : row) value -= form.is_layer_norm ? mean : 0;
    return row;
  };

  Observer observer(model.config.hidden, true, crew);
  for (const std::vector<TokenId>& sample : samples) {
    std::vector<float> before;
    for (const TokenId token : sample) {
      std::vector<float> row = row_of(token);
      for (size_t i = 0; i < before.size(); ++i) before[i] -= row[i];
      if (!before.empty()) observer.add(before, std::array{1.0F});
      before = std::move(row);
    }
  }
  std::optional<Hessian> metric = observer.finish(model.parameters[head].name).hessian;
  // Dampening is strong because the true cost depends on each token's context.
  constexpr double kDampening = 1;
  if (metric) metric->factor(true, kDampening, crew);
  return metric;
}

}  // namespace shardfit
