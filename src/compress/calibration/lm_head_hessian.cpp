#include "compress/calibration/lm_head_hessian.h"

#include <array>
#include <numeric>

#include "compress/calibration/statistics.h"

namespace shardfit {
namespace {

template <typename Kind>
const Node& last_node(const Graph& model) {
  const Node* last = nullptr;
  for (const PlacementUnit& unit : model.units) {
    for (const Node& node : unit.nodes) last = node.is<Kind>() ? &node : last;
  }
  return *last;
}

}  // namespace

bool feeds_lm_head(const Subgraph& subgraph, const Graph& model) {
  const Node& last = model.units[block_unit_ranges(model).back().end - 1].nodes.back();
  const auto* linear = std::get_if<node::Linear>(&last.kind);
  return subgraph.layers.size() == 1 && subgraph.layers.front() == &last && linear != nullptr &&
         linear->epilogue == Epilogue::add;
}

// Only differences between logits matter, so the Hessian is accumulated over the differences
// between the LM head rows of adjacent tokens.
std::optional<Hessian> lm_head_hessian(const Graph& model, BlockWeights& weights,
                                       const Samples& samples, const CalibrationContext& ctx) {
  const Node& norm = last_node<node::Norm>(model);
  const NormParams& norm_params = std::get<node::Norm>(norm.kind).params;
  const std::vector<float> gains = weights.current(norm.parameters.front(), 0);
  const ParameterId lm_head = last_node<node::Linear>(model).parameters.front();
  const auto row_of = [&](TokenId token) {
    std::vector<float> row = weights.original_row(lm_head, token);
    for (size_t i = 0; i < row.size(); ++i)
      row[i] *= gains[i] + (norm_params.unit_offset ? 1.0F : 0.0F);
    const float mean = std::reduce(row.begin(), row.end()) / static_cast<float>(row.size());
    for (float& value : row) value -= norm_params.is_layer_norm ? mean : 0;
    return row;
  };

  InputObserver observer(model.config.hidden, true, ctx);
  for (const std::vector<TokenId>& sample : samples) {
    std::vector<float> previous;
    for (const TokenId token : sample) {
      std::vector<float> row = row_of(token);
      for (size_t i = 0; i < previous.size(); ++i) previous[i] -= row[i];
      if (!previous.empty()) observer.add(previous, std::array{1.0F});
      previous = std::move(row);
    }
  }
  std::optional<Hessian> hessian = observer.finish(model.parameters[lm_head].name).hessian;
  // Dampening is strong because the true cost depends on each token's context.
  constexpr double kDampening = 1;
  if (hessian) hessian->factorize(true, kDampening, ctx);
  return hessian;
}

}  // namespace shardfit
