// The fusion pass, which turns residual additions and gates into epilogues of linear nodes.

#include <algorithm>

#include "model/description.h"

namespace shardfit {
namespace {

Epilogue as_epilogue(const step::Kind& kind) {
  if (std::holds_alternative<step::Add>(kind)) return Epilogue::add;
  if (const auto* gate = std::get_if<step::Gate>(&kind)) return gate->function;
  return Epilogue::none;
}

}  // namespace

void fuse(Description& description, const std::vector<std::string>& kept) {
  std::vector<int> readers(description.values.size());
  for (const Unit& unit : description.units) {
    for (const Step& step : unit.steps) {
      for (const ValueId input : step.inputs) ++readers[input];
    }
  }
  const auto can_absorb = [&](const Step& producer, const Step& consumer) {
    const auto* linear = std::get_if<step::Linear>(&producer.kind);
    return linear != nullptr && linear->epilogue == Epilogue::none &&
           as_epilogue(consumer.kind) != Epilogue::none && consumer.inputs[1] == producer.output &&
           readers[producer.output] == 1 &&
           std::ranges::count(kept, description.values[producer.output].name) == 0;
  };

  for (Unit& unit : description.units) {
    std::vector<Step> fused;
    for (Step& step : unit.steps) {
      if (fused.empty() || !can_absorb(fused.back(), step)) {
        fused.push_back(std::move(step));
        continue;
      }
      fused.back().kind = step::Linear{as_epilogue(step.kind)};
      fused.back().inputs.push_back(step.inputs[0]);
      fused.back().output = step.output;
    }
    unit.steps = std::move(fused);
  }
}

}  // namespace shardfit
