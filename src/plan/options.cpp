#include "plan/options.h"

#include "base/error.h"
#include "base/limits.h"
#include "base/overloaded.h"
#include "base/strings.h"
#include "model/passes/quantize.h"
#include "plan/memory/memory_profile.h"

namespace shardfit {
namespace {

template <typename T>
Json option_json(const T& value) {
  return Overloaded{
      [](const std::vector<std::string>& list) { return Json(Json::array_of(list)); },
      [](const std::map<std::string, uint64_t>& map) {
        return Json(Json::Object(map.begin(), map.end()));
      },
      [](const std::string& text) { return text.empty() ? Json() : Json(text); },
      [](const std::filesystem::path& path) { return Json(path.string()); },
      [](Activations chosen) { return Json(kActivationNames[static_cast<size_t>(chosen)]); },
      [](KvCache chosen) { return Json(kKvCacheNames[static_cast<size_t>(chosen)]); },
      [](Speculate chosen) { return Json(kSpeculateNames[static_cast<size_t>(chosen)]); },
      []<typename U>(const std::optional<U>& maybe) {
        return maybe ? option_json(*maybe) : Json();
      },
      [](std::integral auto number) { return Json(number); }}(value);
}

/// Calls `visit` with the option's member of `plan`, if it has one.
template <typename SomePlan, typename Visit>
void visit_in_plan(const Option& option, SomePlan& plan, const Visit& visit) {
  std::visit(Overloaded{[](std::monostate) {}, [&](auto member) { visit(plan.*member); }},
             option.in_plan);
}

}  // namespace

std::span<const Option> option_table() {
  using enum Option::Trait;
  using Options = PlacementOptions;
  constexpr unsigned kWeights = changes_weights | same_on_all_ranks;
  constexpr unsigned kRuns = same_on_all_ranks | unused_by_rounding;
  constexpr unsigned kGenerates = kRuns | unused_by_calibration | unused_by_training;
  static const std::vector<Option> kTable = {
      {"--devices", "LIST", "The devices to use, such as cpu:0,cpu:1", selects_devices,
       &Options::devices},
      {"--max-memory", "LIST", "Budgets, such as cpu=8GiB; they also select the devices",
       selects_devices, &Options::max_memory},
      {"--threads", "N", "Default: one for each usable core", selects_devices, &Options::threads,
       &Plan::threads, "threads", 1, limits::kThreads},
      {"--offload", "", "Allow (default) or refuse the disk, and the CPU beside a GPU",
       same_on_all_ranks, &Options::offload, &Plan::offload, "offload"},
      {"--device-map", "X", "auto (default), balanced, balanced_low_0, sequential or a JSON file",
       unused_by_rounding, &Options::device_map},
      {"--tp", "N|auto", "Tensor-parallel ranks; auto uses them if that is faster",
       kRuns | unused_by_calibration, &Options::tp, &Plan::tp},
      {"--tp-plan", "X", "How to shard: auto (default), detect or a JSON file", kGenerates,
       &Options::tp_plan},
      {"--pp", "N", "Pipeline stages, each with --tp ranks", kRuns | unused_by_calibration,
       &Options::pp, &Plan::pp},
      {"--hardware", "FILE", "Speeds for the cost model, as JSON", unused_by_rounding,
       &Options::hardware},
      {"--context", "N", "Tokens per sequence, prompt and completion together", kRuns,
       &Options::context, &Plan::context, "context", 1, limits::kContext},
      {"--batch", "N", "Sequences in a batch", kRuns, &Options::batch, &Plan::batch, "batch", 1,
       limits::kBatch},
      {"--quantize", "SCHEME", "Quantize the blocks while loading, such as W4A16 or FP8_BLOCK",
       kWeights, &Options::quantize, &Plan::quantize, "quantize"},
      {"--quantize-head", "SCHEME", "The same for the embedding and the LM head", kWeights,
       &Options::quantize_head, &Plan::quantize_head, "quantize_head"},
      {"--group-size", "N", "Weights that share a scale; -1 for whole rows", kWeights,
       &Options::group_size, &Plan::group_size, "group_size", -1, INT32_MAX},
      {"--adapter", "DIR", "Apply a PEFT LoRA adapter", kWeights, &Options::adapter, &Plan::adapter,
       "adapter"},
      {"--activations", "", "Precision of activations and the KV cache", kRuns,
       &Options::activations, &Plan::activations, "activations"},
      {"--kv-cache", "", "Precision of the KV cache", kRuns | unused_by_training,
       &Options::kv_cache, &Plan::kv_cache, "kv_cache"},
      {"--kv-tokens", "N", "The KV pool that all sequences share; default: what the budget leaves",
       kGenerates, &Options::kv_tokens, &Plan::kv_tokens, "kv_tokens", 0, kMaxKvTokens},
      {"--speculate", "", "How to draft tokens; auto (default) does so where it pays", kGenerates,
       &Options::speculate, &Plan::speculate, "speculate"},
      {"--draft-model", "MODEL", "A smaller model with the same tokenizer, which drafts tokens",
       kGenerates, &Options::draft_model, &Plan::draft_model, "draft_model"},
      {"--draft-tokens", "N", "The length of each draft; by default it adapts", kGenerates,
       &Options::draft_tokens, &Plan::draft_tokens, "draft_tokens", 1, kMaxDraftTokens}};
  return kTable;
}

Json Option::value(const PlacementOptions& options) const {
  return std::visit([&](auto pointer) { return option_json(options.*pointer); }, member);
}

PlacementOptions without(Option::Trait trait, PlacementOptions options) {
  for (const Option& option : option_table()) {
    if (!option.has(trait)) continue;
    std::visit([&](auto member) { options.*member = PlacementOptions().*member; }, option.member);
  }
  return options;
}

void warn_of_unused(Option::Trait trait, const PlacementOptions& options, std::string_view what,
                    const Reporter& reporter) {
  for (const Option& option : option_table()) {
    if (option.has(trait) && option.is_given(options))
      reporter.warn(fmt::format("{} has no effect on {}", option.flag, what));
  }
}

PlacementOptions with_canonical_names(PlacementOptions options) {
  const LoadSchemes schemes(options.quantize, options.quantize_head, options.group_size);
  if (schemes.blocks) options.quantize = schemes.blocks->name;
  if (schemes.lm_head) options.quantize_head = schemes.lm_head->name;
  return options;
}

void record_options(const PlacementOptions& options, Plan& plan) {
  const PlacementOptions canonical = with_canonical_names(options);
  for (const Option& option : option_table()) {
    visit_in_plan(option, plan, [&]<typename T>(T& recorded) {
      // A member of another type is an optional that the planner resolves.
      std::visit(Overloaded{[&](T PlacementOptions::*member) { recorded = canonical.*member; },
                            [](auto /*resolved*/) {}},
                 option.member);
    });
  }
}

PlacementOptions options_of(const Plan& plan) {
  PlacementOptions options;
  for (const Option& option : option_table()) {
    visit_in_plan(option, plan, [&]<typename T>(const T& recorded) {
      std::visit(Overloaded{[&](T PlacementOptions::*member) { options.*member = recorded; },
                            [&](std::optional<T> PlacementOptions::*member) {
                              options.*member = recorded;
                            },
                            [](auto /*other*/) {}},
                 option.member);
    });
  }
  if (plan.kv_tokens == 0) options.kv_tokens.reset();
  for (const DevicePlan& device : plan.devices)
    options.max_memory[device.name] = device.budget_bytes;
  return options;
}

Json::Object options_json(const Plan& plan) {
  Json::Object fields;
  for (const Option& option : option_table()) {
    if (option.json_key == nullptr) continue;
    visit_in_plan(option, plan, [&](const auto& value) {
      fields.emplace_back(option.json_key, option_json(value));
    });
  }
  return fields;
}

void read_options(const JsonField& root, Plan& plan) {
  for (const Option& option : option_table()) {
    if (option.json_key == nullptr) continue;
    const JsonField field = root[option.json_key];
    visit_in_plan(
        option, plan,
        Overloaded{[&](bool& value) { value = field.boolean_or(value); },
                   [&](std::string& value) { value = field.string_or(""); },
                   [&](Activations& value) { read_choice(field, kActivationNames, value); },
                   [&](KvCache& value) { read_choice(field, kKvCacheNames, value); },
                   [&](Speculate& value) {
                     if (field.given()) read_choice(field, kSpeculateNames, value);
                   },
                   [&](std::optional<int64_t>& value) {
                     if (field.given()) value = field.integer(option.min, option.max);
                   },
                   [&]<typename T>(T& value) {
                     if (option.min == 0 && !field.given()) return;
                     value = static_cast<T>(field.integer(option.min, option.max));
                   }});
  }
}

}  // namespace shardfit
