#include "compress/calibration/mixed_precision.h"

#include <algorithm>
#include <cmath>

#include "base/error.h"
#include "compress/calibration/calibrator.h"
#include "compress/output/output_config.h"
#include "shardfit/size.h"

namespace shardfit {
namespace {

// Error of each bit width, relative to 4 bits. It grows faster than the squared quantization step.
constexpr std::pair<int, double> kBitWidths[] = {{2, 60}, {3, 5.5}, {4, 1}, {8, 0.004}};
// Group sizes that vLLM's kernels support, largest first.
constexpr int64_t kGroupSizes[] = {128, 64, 32};
constexpr int64_t kMeasuredLength = 128;
constexpr int64_t kMeasuredTokens = 384;

/// Returns the original model with the parameters `ids` taken from `other`.
CalibrationModel with_parameters_from(const CalibrationModel& original,
                                      const CalibrationModel& other,
                                      std::span<const ParameterId> ids) {
  Graph model = *original.model;
  const auto shards = static_cast<int>(original.open_shards().size());
  for (const ParameterId id : ids) {
    Parameter& parameter = model.parameters[id];
    parameter = *std::ranges::find(other.model->parameters, parameter.name, &Parameter::name);
    const std::function<void(StoredWeight&)> renumber = [&](StoredWeight& weight) {
      for (auto& entry : weight.tensors) entry.second.shard += shards;
      if (weight.shape_tensor) weight.shape_tensor->shard += shards;
      if (!weight.quantized_source) return;
      StoredWeight quantized = *weight.quantized_source;
      renumber(quantized);
      weight.quantized_source = std::make_shared<const StoredWeight>(std::move(quantized));
    };
    std::vector<StoredWeight> sources = *parameter.sources;
    std::ranges::for_each(sources, renumber);
    parameter.sources = std::make_shared<const std::vector<StoredWeight>>(std::move(sources));
  }
  return {std::make_shared<const Graph>(std::move(model)), [&original, &other] {
            std::vector<File> files = original.open_shards();
            std::ranges::move(other.open_shards(), std::back_inserter(files));
            return files;
          }};
}

}  // namespace

MixedPrecisionSearch::MixedPrecisionSearch(const ModelSource& files, const CompressionSpec& spec,
                                           const Graph& model)
    : files_(files), spec_(spec), uniform_(spec.select(files)) {
  const BlockWeights weights(model, uniform_, {});
  for (const std::vector<Subgraph>& subgraphs : partition_blocks(model, uniform_, std::nullopt)) {
    for (const Subgraph& subgraph : subgraphs) {
      LayerSet set{weight_ids_of(subgraph.layers)};
      for (const ParameterId id : set.parameters) {
        for (int64_t expert = 0; expert < model.parameters[id].count(); ++expert) {
          const TensorConversion& conversion = weights.conversion_of(id, expert);
          const size_t index = &conversion - uniform_.conversions.data();
          if (conversion.scheme && std::ranges::count(set.conversions, index) == 0)
            set.conversions.push_back(index);
        }
      }
      if (!set.conversions.empty()) add(std::move(set));
    }
  }
  if (sets_.empty()) fail("--fit finds no layer of a block to quantize; check --ignore");

  // transformers needs one group size for all experts.
  const int64_t group = uniform_.conversions[sets_.front().conversions.front()].scheme->group;
  const bool may_regroup = !spec.options().group_size && group > 0 &&
                           std::ranges::none_of(model.units, &PlacementUnit::is_experts);
  for (LayerSet& set : sets_) list_options(set, group, may_regroup);
  for (size_t option = 0; option < sets_.front().options.size(); ++option) {
    const WeightSelection all =
        spec.select(files, schemes_in(choices_of(std::vector(sets_.size(), option))));
    const CompressedWriter writer(files, all, spec.options().max_shard_size);
    for (LayerSet& set : sets_) {
      for (const size_t conversion : set.conversions)
        set.options[option].bytes += writer.tensor_bytes(conversion);
    }
  }
  const uint64_t least = file_bytes(std::vector<size_t>(sets_.size()));
  if (least <= *spec.options().fit) return;
  fail("--fit is {}, but even with 2 bits the weight files take {} ({} bytes)",
       format_size(*spec.options().fit), format_size(least), least);
}

// A group size that the set cannot use is replaced by the trial model's, so that every set has the
// same number of options.
void MixedPrecisionSearch::list_options(LayerSet& set, int64_t trial_group_size,
                                        bool may_regroup) const {
  for (const auto& [bits, error] : kBitWidths) {
    for (const int64_t wanted : kGroupSizes) {
      const auto divides = [&](size_t index) {
        return uniform_.conversions[index].source_matrix().columns % wanted == 0;
      };
      const bool regroups = may_regroup && std::ranges::all_of(set.conversions, divides);
      const int64_t group = regroups ? wanted : trial_group_size;
      const double ratio =
          regroups ? static_cast<double>(group) / static_cast<double>(trial_group_size) : 1;
      set.options.push_back({bits, group, error * std::pow(ratio, 0.25)});
    }
    set.options.push_back({bits, trial_group_size, error});
  }
}

// transformers needs one scheme for all experts, and one for all layers that it has to dequantize
// on load. Such sets are merged.
void MixedPrecisionSearch::add(LayerSet set) {
  const auto is_tied = [&](const LayerSet& some) {
    const TensorConversion& first = uniform_.conversions[some.conversions.front()];
    return first.is_expert() || needs_dequantize_on_load(files_, first);
  };
  const auto other = is_tied(set) ? std::ranges::find_if(sets_, is_tied) : sets_.end();
  if (other == sets_.end()) return sets_.push_back(std::move(set));
  other->parameters.insert(other->parameters.end(), set.parameters.begin(), set.parameters.end());
  other->conversions.insert(other->conversions.end(), set.conversions.begin(),
                            set.conversions.end());
}

Json MixedPrecisionSearch::choices_of(const std::vector<size_t>& picks) const {
  Json::Object choices;
  for (size_t index = 0; index < sets_.size(); ++index) {
    const Option& option = sets_[index].options[picks[index]];
    for (const size_t conversion : sets_[index].conversions) {
      choices.emplace_back(uniform_.conversions[conversion].name,
                           Json::Object{{"bits", option.bits}, {"group", option.group_size}});
    }
  }
  return choices;
}

std::map<std::string, Scheme> MixedPrecisionSearch::schemes_in(const Json& choices) {
  std::map<std::string, Scheme> schemes;
  if (choices.is_null()) return schemes;
  for (const auto& [name, choice] : JsonField(choices, "the saved choices of --fit").members()) {
    schemes.emplace(name, find_scheme(fmt::format("W{}A16", choice["bits"].integer(2, 8)),
                                      choice["group"].integer(kWholeRow, INT32_MAX), "--fit"));
  }
  return schemes;
}

uint64_t MixedPrecisionSearch::file_bytes(const std::vector<size_t>& picks) const {
  const WeightSelection selection = spec_.select(files_, schemes_in(choices_of(picks)));
  return CompressedWriter(files_, selection, spec_.options().max_shard_size).file_bytes();
}

// Solves a multiple-choice knapsack problem by dynamic programming. After each set, only the Pareto
// frontier of size and error is kept.
std::vector<size_t> MixedPrecisionSearch::best_picks(const std::vector<double>& sensitivities,
                                                     uint64_t budget) const {
  struct PartialChoice {
    uint64_t bytes = 0;
    double error = 0;
    uint32_t parent = 0;
    uint32_t option = 0;
  };
  constexpr size_t kMaxFrontierSize = 2048;
  std::vector<uint64_t> min_remaining_bytes(sets_.size() + 1);
  for (size_t index = sets_.size(); index-- > 0;)
    min_remaining_bytes[index] =
        min_remaining_bytes[index + 1] + sets_[index].options.front().bytes;
  budget = std::max(budget, min_remaining_bytes.front());

  std::vector<std::vector<PartialChoice>> frontiers = {{PartialChoice()}};
  for (size_t index = 0; index < sets_.size(); ++index) {
    const std::vector<Option>& options = sets_[index].options;
    std::vector<PartialChoice> all;
    for (uint32_t parent = 0; parent < frontiers.back().size(); ++parent) {
      for (uint32_t option = 0; option < options.size(); ++option) {
        const PartialChoice& earlier = frontiers.back()[parent];
        const PartialChoice candidate{earlier.bytes + options[option].bytes,
                                      earlier.error + sensitivities[index] * options[option].error,
                                      parent, option};
        if (candidate.bytes + min_remaining_bytes[index + 1] <= budget) all.push_back(candidate);
      }
    }
    std::ranges::stable_sort(all, {}, [](const PartialChoice& candidate) {
      return std::pair(candidate.bytes, candidate.error);
    });
    const uint64_t bucket_bytes = (all.back().bytes - all.front().bytes) / kMaxFrontierSize + 1;
    std::vector<PartialChoice>& frontier = frontiers.emplace_back();
    for (const PartialChoice& candidate : all) {
      if (!frontier.empty() && candidate.error >= frontier.back().error) continue;
      if (frontier.size() > 1 &&
          candidate.bytes / bucket_bytes == frontier.back().bytes / bucket_bytes)
        frontier.pop_back();
      frontier.push_back(candidate);
    }
  }
  std::vector<size_t> picks(sets_.size());
  for (size_t index = sets_.size(), at = frontiers.back().size() - 1; index > 0;
       at = frontiers[index--][at].parent) {
    picks[index - 1] = frontiers[index][at].option;
  }
  return picks;
}

std::pair<Samples, Samples> MixedPrecisionSearch::split_samples(const Samples& samples) {
  Samples measured = truncate_samples(samples, kMeasuredLength, kMeasuredTokens);
  const int64_t skipped = 4 * measured.size() <= samples.size() ? std::ssize(measured) : 0;
  return {std::move(measured), Samples(samples.begin() + skipped, samples.end())};
}

Json MixedPrecisionSearch::choose(const CalibrationModel& original, const CalibrationModel& trial,
                                  const Samples& samples, const CalibrationContext& ctx,
                                  const Reporter& reporter) const {
  const KlEvaluator evaluator(original, samples, ctx);
  const auto tokens = static_cast<uint64_t>(evaluator.tokens());
  std::vector<double> sensitivities;
  sensitivities.reserve(sets_.size());
  for (const LayerSet& set : sets_) {
    // Without the floor, a set whose sensitivity measures as zero would lose bits at no cost.
    sensitivities.push_back(
        1e-9 + evaluator.divergence(with_parameters_from(original, trial, set.parameters)));
    reporter.progress({"Measuring sensitivity", sensitivities.size() * tokens,
                       sets_.size() * tokens, Progress::Unit::tokens});
  }
  const auto error_of = [&](const std::vector<size_t>& picks) {
    double sum = 0;
    for (size_t i = 0; i < picks.size(); ++i)
      sum += sensitivities[i] * sets_[i].options[picks[i]].error;
    return sum;
  };
  std::vector<size_t> trial_picks;
  trial_picks.reserve(sets_.size());
  for (const LayerSet& set : sets_) {
    trial_picks.push_back(std::ranges::find(set.options, 1.0, &Option::error) -
                          set.options.begin());
  }
  // The size of the safetensors headers depends on the choices, so the budget for tensor data is
  // found by iteration.
  const uint64_t size = *spec_.options().fit;
  for (uint64_t budget = size;;) {
    const std::vector<size_t> picks = best_picks(sensitivities, budget);
    const uint64_t bytes = file_bytes(picks);
    if (bytes <= size) {
      // The search merges candidates of nearly equal size, so it can miss an exact fit.
      const bool trial_wins =
          file_bytes(trial_picks) <= size && error_of(trial_picks) <= error_of(picks);
      return choices_of(trial_wins ? trial_picks : picks);
    }
    budget = 0;
    for (size_t index = 0; index < sets_.size(); ++index)
      budget += sets_[index].options[picks[index]].bytes;
    budget -= std::min(budget, bytes - size);
  }
}

}  // namespace shardfit
