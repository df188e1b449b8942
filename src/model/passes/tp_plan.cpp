#include "model/passes/tp_plan.h"

#include <map>
#include <set>

#include "base/error.h"
#include "base/limits.h"
#include "base/strings.h"

namespace shardfit {
namespace {

constexpr const char* kConfigKey = "base_model_tp_plan";

struct Style {
  Split linear = Split::none;
  Split embedding = Split::none;
  bool packs_last_axis = false;
};

Split transposed(Split split) {
  return split == Split::rows ? Split::columns : split == Split::columns ? Split::rows : split;
}

// The sharding pass tracks which columns each rank holds, so the styles that only say where to
// slice, gather or reduce need no split. Fused weights are always sharded part by part.
const std::map<std::string, Style>& styles() {
  constexpr Style kColumn{Split::rows, Split::columns};
  constexpr Style kGathered{Split::rows_gathered, Split::columns};
  constexpr Style kRow{Split::columns, Split::rows};
  constexpr Style kPackedRow{Split::columns, Split::rows, true};
  static const std::map<std::string, Style> kStyles = {
      {"colwise", kColumn},
      {"local_colwise", kColumn},
      {"packed_colwise", kColumn},
      {"colwise_gather_output", kGathered},
      {"colwise_rep", kGathered},
      {"rowwise", kRow},
      {"local_rowwise", kRow},
      {"rowwise_rep", kRow},
      {"rowwise_split_input", kRow},
      {"packed_rowwise", kPackedRow},
      {"local_packed_rowwise", kPackedRow},
      {"embedding_rowwise", {Split::rows_gathered, Split::rows}},
      {"embedding_colwise", {Split::columns, Split::columns}},
      {"grouped_gemm", {Split::experts, Split::experts}},
      {"all_reduce", {}},
      {"ep_dispatch_experts", {}},
      {"ep_router", {}},
      {"gather", {}},
      {"local", {}},
      {"mla_kv_a_proj", {}},
      {"moe_tp_experts", {}},
      {"replicate", {}},
      {"replicated_with_grad_allreduce", {}},
      {"sequence_parallel", {}},
  };
  return kStyles;
}

std::string_view without_suffix(std::string_view text, std::string_view suffix) {
  return text.ends_with(suffix) ? text.substr(0, text.size() - suffix.size()) : text;
}

/// Returns the in-memory name relative to the base model, without ".weight".
std::string relative(std::string_view name, const Graph& model) {
  const ModuleNames& names = model.config.names;
  name = without_suffix(trim(name), ".weight");
  for (const std::string& base :
       {names.base_model, std::string("model"), std::string("language_model")}) {
    if (name.starts_with(base + ".")) name.remove_prefix(base.size() + 1);
  }
  if (!name.empty() && name == names.stored_lm_head) return ModuleNames::kLmHead;
  std::vector<std::string> segments;
  for (const std::string_view segment : split(name, '.')) {
    segments.emplace_back(!segment.empty() && segment == names.stored_mlp ? "mlp" : segment);
  }
  return join(segments, ".");
}

std::string for_any_layer(std::string_view name) {
  std::vector<std::string> segments;
  for (const std::string_view segment : split(name, '.')) {
    segments.emplace_back(parse_integer(segment) ? "*" : segment);
  }
  return join(segments, ".");
}

/// Returns the weights that a node's rule applies to: those of a matmul, an embedding or experts.
std::vector<ParameterId> weights_of(const Node& node) {
  std::vector<ParameterId> ids;
  if (const auto* experts = std::get_if<node::MoeFfn>(&node.kind)) {
    for (const auto& projection : experts->projections) ids.push_back(projection.weight);
  } else if (node.is<node::Linear, node::PerHeadMatmul, node::Embedding>()) {
    ids.push_back(node.parameters.front());
  }
  return ids;
}

/// The LM head is matched by its own name, even if its weight is tied to the embedding.
std::string module_of(const Graph& model, int unit, ParameterId weight) {
  return relative(
      model.is_embedding_or_head(unit) ? model.units[unit].module : model.parameters[weight].name,
      model);
}

bool is_inner(Axis axis) {
  return axis == Axis::query_heads || axis == Axis::kv_heads || axis == Axis::ffn;
}

// Both LoRA weights follow the rule of their layer, but are never sharded along the LoRA rank.
Split lora_split(const Parameter& weight, Split split) {
  const Dimension& split_dimension =
      split == Split::columns ? weight.dimensions.back() : weight.dimensions.front();
  return split_dimension.axis == Axis::lora_rank ? Split::none : split;
}

// A matmul whose outputs are heads or FFN columns is colwise. A matmul that sums over those is
// rowwise.
const char* detected_style(const Node& node, const Dimension& rows, const Dimension& columns) {
  if (node.is<node::Embedding>()) {
    return rows.axis == Axis::vocabulary ? "embedding_rowwise" : nullptr;
  }
  if (rows.axis == Axis::vocabulary) return "colwise_gather_output";
  if (is_inner(rows.axis)) return "colwise";
  return is_inner(columns.axis) ? "rowwise" : nullptr;
}

TpRules detect(const Graph& model) {
  TpRules rules;
  for (int unit = 0; unit <= model.lm_head(); ++unit) {
    for (const Node& node : model.units[unit].nodes) {
      for (const ParameterId id : weights_of(node)) {
        const std::vector<Dimension>& dimensions = model.parameters[id].dimensions;
        const char* style = detected_style(node, dimensions.front(), dimensions.back());
        if (style == nullptr || model.parameters[id].is_lora()) continue;
        const TpRules::value_type rule{for_any_layer(module_of(model, unit, id)), style};
        if (std::ranges::count(rules, rule) == 0) rules.push_back(rule);
      }
    }
  }
  return rules;
}

TpRules read_rules(const JsonField& object) {
  TpRules rules;
  for (const auto& [module, style] : object.members()) rules.emplace_back(module, style.string());
  return rules;
}

// A base model's plan leaves out the embedding and the LM head, so their usual styles are added.
TpRules with_embedding_and_head(TpRules rules, const Graph& model) {
  const auto add = [&](const PlacementUnit& end, const char* style) {
    const std::string module = relative(end.module, model);
    const auto names_it = [&](const auto& rule) { return relative(rule.first, model) == module; };
    if (std::ranges::none_of(rules, names_it)) rules.emplace_back(module, style);
  };
  add(model.units.front(), "embedding_rowwise");
  add(model.units.back(), "colwise_gather_output");
  return rules;
}

class TpPlanResolver {
 public:
  TpPlanResolver(const TpPlan& plan, const Graph& model) : plan_(plan), model_(model) {
    for (const auto& given : plan.rules) {
      const auto style = styles().find(ascii_lower(trim(given.second)));
      if (style == styles().end()) {
        std::vector<std::string> known;
        for (const auto& entry : styles()) known.push_back(entry.first);
        reject(given, "which is not supported; the styles are " + join(known, ", "));
      }
      rules_[relative(given.first, model)] = {&given, style->second};
    }
  }

  Splits run() {
    Splits splits(model_.units.size());
    for (int unit = 0; unit <= model_.lm_head(); ++unit) {
      for (const Node& node : model_.units[unit].nodes)
        splits[unit].push_back(split_of(unit, node));
    }
    return splits;
  }

  /// Checks the rules that no weight has used. Call this after `run`.
  void check_unused_rules(const Reporter& reporter) const {
    const std::set<std::string> known = known_names();
    std::vector<std::string> unused;
    for (const auto& [name, rule] : rules_) {
      if (rule.used) continue;
      const bool follows_a_weight = name.ends_with("bias") || name.ends_with(".sinks");
      if (!known.contains(name)) {
        unused.push_back(quote(rule.given->first));
      } else if (rule.style.linear != Split::none && !follows_a_weight) {
        reject(*rule.given, "but only linear layers, embeddings and experts can be sharded");
      }
    }
    if (unused.empty()) return;
    if (unused.size() == rules_.size()) {
      fail("{} names no module of this model; its rules look like '{}.*.{}.{}'", plan_.where,
           model_.config.names.blocks, model_.config.names.attention,
           model_.config.names.attention_output);
    }
    reporter.warn(fmt::format("{}: the model has no {}", plan_.where, join(unused, ", ")));
  }

 private:
  struct Rule {
    const TpRules::value_type* given = nullptr;
    Style style;
    bool used = false;
  };

  [[noreturn]] void reject(const TpRules::value_type& rule, std::string_view problem) const {
    fail("{} gives {} the style {}, {}", plan_.where, quote(rule.first), quote(rule.second),
         problem);
  }

  // The most specific name wins.
  const Rule* find(int unit, ParameterId weight) {
    std::vector<std::string> names = {module_of(model_, unit, weight)};
    for (const std::string& alias : model_.parameters[weight].aliases) {
      names.push_back(relative(alias, model_));
    }
    if (model_.units[unit].is_experts()) {
      names.push_back(relative(model_.units[unit].module, model_));
    }
    const Rule* best = nullptr;
    for (const std::string& name : names) {
      for (const std::string& key : {name, for_any_layer(name)}) {
        const auto found = rules_.find(key);
        if (found == rules_.end()) continue;
        found->second.used = true;
        if (best == nullptr) best = &found->second;
      }
    }
    return best;
  }

  Split split_of(int unit, const Node& node) {
    const bool is_embedding = node.is<node::Embedding>();
    const bool is_experts = node.is<node::MoeFfn>();
    std::vector<Split> splits;
    bool is_transposed = false;
    for (const ParameterId id : weights_of(node)) {
      const Rule* rule = find(unit, id);
      const Style style = rule == nullptr ? Style() : rule->style;
      if (const Parameter& weight = model_.parameters[id]; weight.is_lora()) {
        return lora_split(weight, style.linear);
      }
      if (style.linear == Split::experts && !is_experts)
        reject(*rule->given, "which is for experts");
      // Gate and up are packed along their outputs. A plan that packs them along the last axis is
      // meant for experts that are stored [in, out].
      is_transposed |= is_experts && style.packs_last_axis;
      splits.push_back(is_embedding    ? style.embedding
                       : is_transposed ? transposed(style.linear)
                                       : style.linear);
    }
    if (!is_experts) return splits.empty() ? Split::none : splits.front();

    // An expert runs as one node, so no all-gather can happen inside it.
    const Split first = splits.front();
    const Split last = first == Split::rows ? Split::columns : first;
    if (splits.end()[-2] == first && splits.back() == last && first != Split::columns &&
        first != Split::rows_gathered) {
      return first;
    }
    fail(
        "{} must shard all the weights of {} in the same way: gate and up colwise with down "
        "rowwise, or all by grouped_gemm, or none",
        plan_.where, model_.units[unit].module);
  }

  /// Returns the names of all parameters and of all modules that contain a parameter.
  std::set<std::string> known_names() const {
    std::set<std::string> known;
    for (const Parameter& parameter : model_.parameters) {
      std::string name = relative(parameter.name, model_);
      const auto add = [&](const std::string& each) { known.insert({each, for_any_layer(each)}); };
      // Fused experts name their bias "<weight>_bias".
      if (name.ends_with(".bias")) add(std::string(without_suffix(name, ".bias")) + "_bias");
      for (size_t end = name.size(); end != std::string::npos; end = name.rfind('.')) {
        name.resize(end);
        add(name);
      }
    }
    return known;
  }

  const TpPlan& plan_;
  const Graph& model_;
  std::map<std::string, Rule> rules_;
};

}  // namespace

TpPlan choose_tp_plan(const std::string& choice, const Graph& model) {
  const ModelConfig& config = model.config;
  if (choice == "auto" && !config.config_tp_plan.is_null()) {
    const std::string where = fmt::format("config.json: '{}'", kConfigKey);
    return {"config", with_embedding_and_head(read_rules({config.config_tp_plan, where}), model),
            where};
  }
  if (choice == "auto" && !config.builtin_tp_plan.empty()) {
    return {"builtin", with_embedding_and_head(config.builtin_tp_plan, model)};
  }
  if (choice == "auto" || choice == "detect") return {"detected", detect(model)};

  if (std::error_code unknown; !fs::exists(choice, unknown)) {
    fail("--tp-plan {} is neither auto, detect nor a JSON file", quote(choice));
  }
  const Json document = Json::read(choice, limits::kConfigBytes);
  const JsonField root(document, printable(choice));
  const JsonField nested = root[kConfigKey];
  if (!nested.given() && root["model_type"].given()) {
    fail("--tp-plan {} is a model's config that has no '{}'", quote(choice), kConfigKey);
  }
  return {"file",
          nested.given() ? with_embedding_and_head(read_rules(nested), model) : read_rules(root),
          printable(choice)};
}

Splits resolve_tp_plan(const TpPlan& plan, const Graph& model, const Reporter& reporter) {
  TpPlanResolver resolver(plan, model);
  Splits splits = resolver.run();
  if (plan.source == "file" || plan.source == "config") resolver.check_unused_rules(reporter);
  return splits;
}

}  // namespace shardfit
