#include "compress/calibration/calibrator.h"

#include <malloc.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <numeric>

#include "base/error.h"
#include "compress/calibration/lm_head_hessian.h"
#include "compress/calibration/moe.h"

#include "compress/calibration/calibration_plan.h"
#include "model/graph/dataflow.h"

namespace shardfit {
namespace {

bool matches_any(std::span<const ModulePattern> patterns, const std::string& weight) {
  return std::ranges::any_of(patterns, [&](const ModulePattern& pattern) {
    return matches_weight_or_parent(pattern, weight);
  });
}

const std::string& weight_name(const Node& node, const Graph& model) {
  return model.parameters[node.parameters.front()].name;
}

bool is_smoothed(const std::optional<Smoothing>& smoothing, const Subgraph& subgraph,
                 const Graph& model) {
  if (!smoothing || subgraph.smoothing_source == nullptr ||
      subgraph.smoothing_source->parameters.empty())
    return false;
  const auto is_ignored = [&](const Node* node) {
    return matches_any(smoothing->ignore, weight_name(*node, model));
  };
  if (is_ignored(subgraph.smoothing_source) || std::ranges::any_of(subgraph.layers, is_ignored))
    return false;
  const node::Kind& kind = subgraph.smoothing_source->kind;
  if (smoothing->sources.empty()) return std::holds_alternative<node::Norm>(kind);
  return !std::holds_alternative<node::Attention>(kind) &&
         matches_any(smoothing->sources, weight_name(*subgraph.smoothing_source, model));
}

// The experts of a layer run as one stacked tensor, so they need the same layout.
void check_same_scheme(const TensorConversion& expert, const TensorConversion& first) {
  const auto stored_matrix = [](const TensorConversion& some) {
    return some.scheme ? some.quantized_matrix() : some.source_matrix();
  };
  if (&expert == &first || stored_matrix(expert) == stored_matrix(first)) return;
  fail("{} and {} would differ in their schemes, but the experts of a layer must be alike",
       first.module(), expert.module());
}

void check_pruning_pattern(const TensorConversion& conversion, int64_t inputs) {
  const std::optional<Pruning>& pruning = conversion.layer_recipe.pruning;
  if (!pruning || pruning->nm_group_size == 0 || inputs % pruning->nm_group_size == 0) return;
  fail(
      "{} has {} inputs, which groups of {} do not divide; --ignore it, or prune without a "
      "structure",
      conversion.module(), inputs, pruning->nm_group_size);
}

}  // namespace

std::vector<std::vector<Subgraph>> partition_blocks(const Graph& model,
                                                    const WeightSelection& selection,
                                                    const std::optional<Smoothing>& smoothing) {
  const BlockWeights weights(model, selection, {});
  std::vector<std::string> smoothed;
  const auto splits_before = [&](const Subgraph& subgraph) {
    bool changes = is_smoothed(smoothing, subgraph, model);
    if (changes) smoothed.push_back(weight_name(*subgraph.smoothing_source, model));
    for (const ParameterId id : weight_ids_of(subgraph.layers)) {
      for (int64_t expert = 0; expert < model.parameters[id].count(); ++expert) {
        check_pruning_pattern(weights.conversion_of(id, expert),
                              model.parameters[id].matrix.columns);
        check_same_scheme(weights.conversion_of(id, expert), weights.conversion_of(id));
        changes |= LayerCompressor::modifies(weights.conversion_of(id, expert));
      }
    }
    return changes;
  };
  std::vector<std::vector<Subgraph>> subgraphs;
  const std::vector<std::vector<ActivationId>> carried = live_in_activations(model);
  for (const Range units : block_unit_ranges(model))
    subgraphs.push_back(split_block(model, units, carried[units.end], splits_before));
  for (const ModulePattern& norm : smoothing ? smoothing->sources : std::vector<ModulePattern>()) {
    if (std::ranges::any_of(smoothed, [&](const std::string& name) {
          return matches_weight_or_parent(norm, name);
        }))
      continue;
    fail("the recipe's mapping for {} matches no norm or up_proj that only linear layers read",
         quote(norm.text()));
  }
  return subgraphs;
}

Calibrator::Calibrator(const Settings& settings, const Samples& samples, BlockWeights& weights,
                       const CalibrationContext& ctx)
    : settings_(settings),
      samples_(samples),
      tokens_(count_tokens(samples)),
      weights_(weights),
      ctx_(ctx) {}

// Each token contributes to the Hessian in proportion to its norm, not its squared norm. Large
// inputs come with large hidden states, which the next norm layer shrinks, and a few tokens are
// hundreds of times larger than the rest.
InputStatistics Calibrator::observe(const ActivationStore& inputs,
                                    std::span<WeightEntry* const> entries,
                                    const CalibrationContext& ctx) const {
  constexpr int64_t kChunkTokens = 48;
  const int64_t width = inputs.width();
  InputObserver observer(width, LayerCompressor::wants_hessian(entries), ctx);
  std::vector<float> rows(kChunkTokens * width);
  std::array<float, kChunkTokens> weights{};
  for (int64_t first = 0; first < tokens_; first += kChunkTokens) {
    const int64_t count = std::min(kChunkTokens, tokens_ - first);
    ctx_.parallel_ranges(count, 1, [&](Range some) {
      inputs.read(first + some.begin,
                  std::span(rows).subspan(some.begin * width, some.size() * width));
      for (int64_t token = some.begin; token < some.end; ++token) {
        const float* row = &rows[token * width];
        const float squared_norm = std::transform_reduce(row, row + width, row, 0.0F);
        weights[token] = std::isnormal(squared_norm) ? std::pow(squared_norm, -0.25F) : 0;
      }
    });
    observer.add(rows, std::span(weights).first(count));
  }
  return observer.finish(entries.front()->name);
}

void Calibrator::compress_linears(const Subgraph& subgraph, ActivationStores& stores,
                                  LayerCompressor& compressor, const CalibrationContext& ctx) {
  const Graph& model = settings_.model;
  const std::vector<WeightEntry*> entries = weights_.entries_of(weight_ids_of(subgraph.layers));
  ActivationStore& inputs = stores.at(subgraph.layers.front()->inputs.front());
  std::optional<Hessian> output_hessian;
  if (entries.front()->recipe().gptq && feeds_lm_head(subgraph, model)) {
    output_hessian = lm_head_hessian(model, weights_, samples_, ctx);
  }
  InputStatistics stats = observe(inputs, entries, ctx);
  stats.output_hessian = std::move(output_hessian);

  const std::optional<SmoothingSource> smoothing_source =
      subgraph.smoothing_source != nullptr
          ? SmoothingSource::of(*subgraph.smoothing_source, model, weights_)
          : std::nullopt;
  std::vector<float> channel_scales;
  if (is_smoothed(settings_.smoothing, subgraph, model) && !smoothing_source) {
    compressor.record_fallback(
        *entries.front(), "it was not smoothed, as the layer before it has no per-channel scales");
  } else if (is_smoothed(settings_.smoothing, subgraph, model)) {
    channel_scales = compressor.smoothquant_scales(entries, stats, settings_.smoothing->strength);
  } else if (smoothing_source && settings_.scales_channels) {
    channel_scales = compressor.gptq_channel_scales(entries, stats);
  }
  if (!channel_scales.empty()) {
    smoothing_source->divide(channel_scales);
    inputs.divide_by(channel_scales);
  }
  compressor.compress(entries, stats, std::move(channel_scales));
}

Executor Calibrator::load(ExtractedGraph& part, const ActivationStores& stores) {
  weights_.override_parameters(part);
  uint64_t held_bytes = weights_.result_bytes();
  for (const auto& [id, store] : stores)
    held_bytes += settings_.spills_to_disk ? 0 : tokens_ * store.width() * sizeof(float);
  const Placement placement = ctx_.plan->place(part, held_bytes);
  std::vector<std::unique_ptr<Device>> devices;
  for (const DeviceBudget& device : placement.devices)
    devices.push_back(ctx_.opener.open(device.name));
  std::vector<File> shards;
  for (const File& shard : weights_.shards()) shards.push_back(shard.duplicate());
  return {std::make_shared<const Graph>(std::move(part.graph)),
          placement,
          std::move(devices),
          std::move(shards),
          {},
          ctx_.env.checks};
}

void Calibrator::forward(const Subgraph& subgraph, ActivationStores& stores) {
  const Graph& model = settings_.model;
  for (const ActivationId output : subgraph.outputs)
    stores.emplace(output, new_store(model.activations[output].width));
  ExtractedGraph part = extract_subgraph(model, subgraph.nodes, subgraph.inputs, subgraph.outputs);
  Executor executor = load(part, stores);

  int64_t first_token = 0;  // Where the forward call's rows are in the stores.
  const auto in_parallel = [&](ActivationId id, auto rows, const auto& copy) {
    ActivationStore& store = stores.at(part.activation_origins[id]);
    const int64_t width = store.width();
    ctx_.parallel_ranges(std::ssize(rows) / width, 1, [&](Range some) {
      copy(store, first_token + some.begin, rows.subspan(some.begin * width, some.size() * width));
    });
  };
  const ForwardHooks hooks{
      [&](ActivationId id, std::span<float> rows) {
        in_parallel(id, rows, std::mem_fn(&ActivationStore::read));
      },
      [&](ActivationId id, std::span<const float> rows) {
        std::atomic<bool> is_finite = true;
        in_parallel(id, rows,
                    [&](ActivationStore& store, int64_t first, std::span<const float> some) {
                      if (!ctx_.env.kernels->argmax(some).all_finite) is_finite = false;
                      store.write(first, some);
                    });
        if (is_finite) return;
        executor.verify();
        executor.check_weights();
        fail<CheckError>(
            "{} gives values that are not finite: the model overflows on the calibration data",
            executor.model().activations[id].name);
      }};
  const int64_t chunk_tokens = executor.runtime_config().chunk_tokens;
  for (const std::vector<TokenId>& sample : samples_) {
    executor.kv_pool().free(0);
    std::vector<BatchToken> batch;
    for (int64_t at = 0; at < std::ssize(sample); ++at) {
      batch.push_back({sample[at], 0, at, std::ssize(sample), true});
      if (std::ssize(batch) < chunk_tokens && at + 1 < std::ssize(sample)) continue;
      executor.forward(batch, hooks);
      first_token += std::ssize(batch);
      batch.clear();
    }
    ctx_.ranks.check();
  }
  executor.verify();
  for (const ActivationId spent : subgraph.freed) stores.erase(spent);
}

void Calibrator::compress(std::span<const Subgraph> subgraphs, ActivationStores& stores,
                          std::vector<Fallback>& fallbacks,
                          const std::function<void()>& on_subgraph) {
  const Graph& model = settings_.model;
  LayerCompressor compressor(weights_, ctx_, fallbacks);
  for (const Subgraph& subgraph : subgraphs) {
    forward(subgraph, stores);
    if (!subgraph.layers.empty()) {
      const Node& layer = *subgraph.layers.front();
      CalibrationContext ctx = ctx_;
      ctx.device = ctx_.plan->device_of(layer, model);
      layer.is<node::MoeFfn>() ? compress_experts(model, layer, stores, weights_, compressor, ctx)
                               : compress_linears(subgraph, stores, compressor, ctx);
    }
    ::malloc_trim(0);  // Memory that malloc retains would add to the next subgraph's peak.
    on_subgraph();
  }
}

}  // namespace shardfit
