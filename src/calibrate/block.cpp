#include "calibrate/block.h"

#include <malloc.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <numeric>

#include "base/error.h"
#include "calibrate/experts.h"
#include "calibrate/head_metric.h"

#include "model/graph/dataflow.h"

namespace shardfit {
namespace {

bool names(std::span<const ModulePattern> patterns, const std::string& weight) {
  return std::ranges::any_of(patterns, [&](const ModulePattern& pattern) {
    return matches_weight_or_parent(pattern, weight);
  });
}

const std::string& weight_of(const Node& step, const Graph& model) {
  return model.parameters[step.parameters.front()].name;
}

bool smooths(const std::optional<Smoothing>& smoothing, const Leg& leg, const Graph& model) {
  if (!smoothing || leg.producer == nullptr || leg.producer->parameters.empty()) return false;
  const auto is_ignored = [&](const Node* step) {
    return names(smoothing->ignore, weight_of(*step, model));
  };
  if (is_ignored(leg.producer) || std::ranges::any_of(leg.layers, is_ignored)) return false;
  const node::Kind& kind = leg.producer->kind;
  if (smoothing->sources.empty()) return std::holds_alternative<node::Norm>(kind);
  return !std::holds_alternative<node::Attention>(kind) &&
         names(smoothing->sources, weight_of(*leg.producer, model));
}

// The experts of a layer run as one stacked tensor, so they need the same layout.
void check_alike(const TensorConversion& expert, const TensorConversion& first) {
  const auto held = [](const TensorConversion& some) {
    return some.scheme ? some.quantized_matrix() : some.source_matrix();
  };
  if (&expert == &first || held(expert) == held(first)) return;
  fail("{} and {} would differ in their schemes, but the experts of a layer must be alike",
       first.module(), expert.module());
}

void check_run(const TensorConversion& conversion, int64_t inputs) {
  const std::optional<Pruning>& pruning = conversion.layer_recipe.pruning;
  if (!pruning || pruning->nm_group_size == 0 || inputs % pruning->nm_group_size == 0) return;
  fail(
      "{} has {} inputs, which runs of {} do not divide; --ignore it, or prune without a structure",
      conversion.module(), inputs, pruning->nm_group_size);
}

}  // namespace

std::vector<std::vector<Leg>> schedule_legs(const Graph& model, const WeightSelection& selection,
                                            const std::optional<Smoothing>& smoothing) {
  const BlockWeights weights(model, selection, {});
  std::vector<std::string> smoothed;
  const auto stops_at = [&](const Leg& leg) {
    bool changes = smooths(smoothing, leg, model);
    if (changes) smoothed.push_back(weight_of(*leg.producer, model));
    for (const ParameterId id : matrices_of(leg.layers)) {
      for (int64_t expert = 0; expert < model.parameters[id].count(); ++expert) {
        check_run(weights.conversion_of(id, expert), model.parameters[id].matrix.columns);
        check_alike(weights.conversion_of(id, expert), weights.conversion_of(id));
        changes |= Treater::changes(weights.conversion_of(id, expert));
      }
    }
    return changes;
  };
  std::vector<std::vector<Leg>> legs;
  const std::vector<std::vector<ActivationId>> carried = live_in_activations(model);
  for (const Range units : blocks_of(model))
    legs.push_back(legs_of(model, units, carried[units.end], stops_at));
  for (const ModulePattern& norm : smoothing ? smoothing->sources : std::vector<ModulePattern>()) {
    if (std::ranges::any_of(smoothed, [&](const std::string& name) {
          return matches_weight_or_parent(norm, name);
        }))
      continue;
    fail("the recipe's mapping for {} matches no norm or up_proj that only linear layers read",
         quote(norm.text()));
  }
  return legs;
}

Calibrator::Calibrator(const Settings& settings, const Samples& samples, BlockWeights& weights,
                       const Crew& crew)
    : settings_(settings),
      samples_(samples),
      tokens_(count_tokens(samples)),
      weights_(weights),
      crew_(crew) {}

// Reads only the rows of the samples' tokens, because an embedding can be larger than any block.
Spools Calibrator::embed() const {
  Spools spools;
  for (const Node* lookup : lookups_of(settings_.model)) {
    const auto& kind = std::get<node::Embedding>(lookup->kind);
    Spool rows = new_spool(settings_.model.activations[lookup->output].width);
    int64_t token = 0;
    for (const std::vector<TokenId>& sample : samples_) {
      for (int64_t position = 0; position < std::ssize(sample); ++position) {
        std::vector<float> row = weights_.original_row(
            lookup->parameters.front(), kind.by_position ? position : sample[position]);
        for (float& value : row) value *= kind.scale;
        rows.write(token++, row);
      }
    }
    spools.emplace(lookup->output, std::move(rows));
  }
  return spools;
}

// Each token contributes to the Hessian in proportion to its norm, not its squared norm. Large
// inputs come with large hidden states, which the next norm layer shrinks, and a few tokens are
// hundreds of times larger than the rest.
Statistics Calibrator::observe(const Spool& inputs, std::span<Slab* const> slabs) const {
  constexpr int64_t kTokensAtOnce = 48;
  const int64_t width = inputs.width();
  Observer observer(width, Treater::wants_hessian(slabs), crew_);
  std::vector<float> rows(kTokensAtOnce * width);
  std::array<float, kTokensAtOnce> weights{};
  for (int64_t first = 0; first < tokens_; first += kTokensAtOnce) {
    const int64_t count = std::min(kTokensAtOnce, tokens_ - first);
    crew_.share(count, 1, [&](Range some) {
      inputs.read(first + some.begin,
                  std::span(rows).subspan(some.begin * width, some.size() * width));
      for (int64_t token = some.begin; token < some.end; ++token) {
        const float* row = &rows[token * width];
        const float square = std::transform_reduce(row, row + width, row, 0.0F);
        weights[token] = std::isnormal(square) ? std::pow(square, -0.25F) : 0;
      }
    });
    observer.add(rows, std::span(weights).first(count));
  }
  return observer.finish(slabs.front()->name);
}

void Calibrator::treat_linears(const Leg& leg, Spools& spools, Treater& treater) {
  const Graph& model = settings_.model;
  const std::vector<Slab*> slabs = weights_.slabs_of(matrices_of(leg.layers));
  Spool& inputs = spools.at(leg.layers.front()->inputs.front());
  std::optional<Hessian> output_metric;
  if (slabs.front()->treatment().gptq && feeds_head(leg, model)) {
    output_metric = head_metric(model, weights_, samples_, crew_);
  }
  Statistics seen = observe(inputs, slabs);
  seen.output_metric = std::move(output_metric);

  const std::optional<Producer> producer =
      leg.producer != nullptr ? Producer::of(*leg.producer, model, weights_) : std::nullopt;
  std::vector<float> stretch;
  if (smooths(settings_.smoothing, leg, model) && !producer) {
    treater.fall_back(*slabs.front(),
                      "it was not smoothed, as the layer before it has no scales for single rows");
  } else if (smooths(settings_.smoothing, leg, model)) {
    stretch = treater.smoothing(slabs, seen, settings_.smoothing->strength);
  } else if (producer && settings_.stretches) {
    stretch = treater.stretch(slabs, seen);
  }
  if (!stretch.empty()) {
    producer->divide(stretch);
    inputs.divide_by(stretch);
  }
  treater.treat(slabs, seen, std::move(stretch));
}

void Calibrator::forward(const Leg& leg, Spools& spools) {
  for (const ActivationId output : leg.outputs)
    spools.emplace(output, new_spool(settings_.model.activations[output].width));
  run_leg(settings_.model, leg, weights_, samples_, spools, settings_.sizing, crew_);
  for (const ActivationId spent : leg.spent) spools.erase(spent);
}

void Calibrator::compress(std::span<const Leg> legs, Spools& spools,
                          std::vector<Fallback>& fallbacks, const std::function<void()>& on_leg) {
  const Graph& model = settings_.model;
  Treater treater(weights_, crew_, fallbacks);
  for (const Leg& leg : legs) {
    forward(leg, spools);
    if (!leg.layers.empty() && std::holds_alternative<node::MoeFfn>(leg.layers.front()->kind)) {
      treat_experts(model, *leg.layers.front(), spools, weights_, treater, crew_);
    } else if (!leg.layers.empty()) {
      treat_linears(leg, spools, treater);
    }
    ::malloc_trim(0);  // Memory that malloc retains would add to the next subgraph's peak.
    on_leg();
  }
}

}  // namespace shardfit
