// Parses the stages and modifiers of a recipe document.
#include <cmath>

#include "base/file.h"
#include "base/limits.h"
#include "base/strings.h"
#include "compress/recipe/fields.h"
#include "compress/recipe/stages.h"
#include "compress/recipe/yaml.h"

namespace shardfit {
namespace {

// These fields control how llm-compressor runs, and do not affect its result.
const Words kProcedureFields = {
    "requires_calibration_data", "sequential_update",    "sequential_targets",        "block_size",
    "offload_hessians",          "batched_quantization", "bypass_divisibility_checks"};
const Words kQuantizationFields = {"targets",         "ignore",          "scheme",
                                   "config_groups",   "kv_cache_scheme", "observer",
                                   "weight_observer", "input_observer",  "output_observer"};
const Words kPruningFields = {"sparsity",         "mask_structure", "targets",  "ignore",
                              "sparsity_profile", "owl_m",          "owl_lmbda"};
const Words kDampeningFields = {"dampening_frac", "percdamp"};

Json strip_wrappers(const Json& json) {
  if (const auto* text = json.get_if<std::string>()) return without_wrappers(*text);
  if (const auto* items = json.get_if<Json::Array>()) {
    Json::Array list(items->size());
    std::ranges::transform(*items, list.begin(), strip_wrappers);
    return list;
  }
  if (json.get_if<Json::Object>() == nullptr) return json;
  Json::Object members = *json.get_if<Json::Object>();
  for (auto& [name, value] : members) value = strip_wrappers(value);
  return members;
}

std::vector<ModulePattern> patterns_in(const JsonField& field,
                                       const char* default_pattern = nullptr) {
  std::vector<ModulePattern> patterns;
  if (field.given()) {
    for (const JsonField& item : one_or_many(field))
      patterns.emplace_back(item.string(), item.where());
  } else if (default_pattern != nullptr) {
    patterns.emplace_back(default_pattern, field.where());
  }
  return patterns;
}

std::optional<double> dampening_of(const JsonField& modifier) {
  for (const std::string_view name : kDampeningFields) {
    const JsonField field = modifier[name];
    if (field.given()) return checked_fraction(field.where(), field.number());
  }
  return std::nullopt;
}

Recipe::Scope scope_of(const JsonField& modifier) {
  return {patterns_in(modifier["targets"], "Linear"), patterns_in(modifier["ignore"]),
          modifier.where()};
}

bool is_training_stage(const JsonField& stage) {
  return stage.is<Json::Object>() && stage["run_type"].string_or("") == "train";
}

bool uses_act_order(const JsonField& modifier) {
  return !modifier["actorder"].present() || read_act_order(modifier["actorder"]);
}

// Old recipes give the scheme in one modifier, and ask for GPTQ in the next.
void add_gptq_for_earlier_schemes(const JsonField& modifier, Recipe& recipe) {
  if (recipe.quantization_modifiers.empty()) {
    modifier.reject("needs a scheme, or a QuantizationModifier before it");
  }
  recipe.gptq_modifiers.push_back(
      {scope_of(modifier), dampening_of(modifier), uses_act_order(modifier)});
}

void read_quantization(const JsonField& modifier, bool gptq, Recipe& recipe) {
  require_unset(modifier, {"kv_cache_scheme", "output_observer"});
  for (const char* name : {"observer", "weight_observer", "input_observer"}) {
    check_observer(modifier[name]);
  }
  const JsonField scheme = modifier["scheme"];
  const JsonField groups = modifier["config_groups"];
  if (scheme.given() && groups.given()) scheme.reject("cannot go with config_groups");
  if (!scheme.given() && !groups.given()) {
    if (gptq) return add_gptq_for_earlier_schemes(modifier, recipe);
    modifier.reject("needs a scheme or config_groups");
  }
  const auto add = [&](const JsonField& targets, std::pair<Scheme, LayerRecipe> chosen,
                       bool group_act_order) {
    LayerRecipe& layer_recipe = chosen.second;
    layer_recipe.gptq = gptq;
    layer_recipe.dampening = dampening_of(modifier);
    layer_recipe.act_order = uses_act_order(modifier) || group_act_order;
    recipe.quantization_modifiers.push_back(
        {{patterns_in(targets, "Linear"), patterns_in(modifier["ignore"]), modifier.where()},
         chosen.first,
         layer_recipe});
  };
  const auto preset = [&](const std::string& name) { return find_preset(name, 0, scheme.where()); };
  if (scheme.is<std::string>()) return add(modifier["targets"], preset(scheme.string()), false);
  for (const auto& [name, group] : (scheme.given() ? scheme : groups).members()) {
    if (!group.is<Json::Object>()) {
      add(group, preset(name), false);
      continue;
    }
    const auto chosen = read_config_group(group);
    add(group["targets"].given() ? group["targets"] : modifier["targets"], chosen,
        chosen.second.act_order);
  }
}

void read_pruning(const JsonField& modifier, PruneMethod method, Recipe& recipe) {
  require_unset(modifier, {"sparsity_profile", "owl_m", "owl_lmbda"});
  if (!recipe.gptq_modifiers.empty() ||
      std::ranges::any_of(recipe.quantization_modifiers, &LayerRecipe::gptq,
                          &Recipe::QuantizationModifier::layer_recipe)) {
    modifier.reject("must come before GPTQModifier, or it would undo that one's work");
  }
  const JsonField structure = modifier["mask_structure"];
  const std::string mask = structure.string_or("0:0");
  Recipe::PruningModifier parsed{scope_of(modifier)};
  for (const JsonField& value : one_or_many(modifier["sparsity"])) {
    Pruning pruning;
    if (mask != "0:0" && mask != "unstructured") {
      pruning = Pruning::parse(mask, structure.where());
      if (std::abs(value.number_or(pruning.sparsity) - pruning.sparsity) > 0.01) {
        value.reject(fmt::format("conflicts with the mask_structure {}", quote(mask)));
      }
    } else {
      pruning.sparsity = value.number();
      if (!(pruning.sparsity >= 0 && pruning.sparsity < 1))
        value.reject("must be from 0 to below 1");
    }
    pruning.method = method;
    pruning.dampening = dampening_of(modifier);
    parsed.by_block.push_back(pruning);
  }
  recipe.pruning_modifiers.push_back(std::move(parsed));
}

void read_smoothing(const JsonField& modifier, Recipe& recipe) {
  if (recipe.smoothing) modifier.reject("is the second of its kind, which is not supported");
  if (modifier["algorithm"].string_or("smoothquant") != "smoothquant") {
    modifier["algorithm"].reject("is not supported; it must be smoothquant");
  }
  const JsonField strength = modifier["smoothing_strength"];
  Smoothing smoothing{checked_fraction(strength.where(), strength.number_or(0.5)),
                      {},
                      patterns_in(modifier["ignore"])};
  if (modifier["mappings"].given()) {
    for (const JsonField& mapping : modifier["mappings"].items()) {
      const std::vector<JsonField> sides = mapping.items();
      if (sides.size() != 2) mapping.reject("must be [[layers], norm]");
      // Every layer that reads the norm is scaled, listed or not. Otherwise the model's output
      // would change.
      recipe.required_targets.push_back({patterns_in(sides[0]), {}, mapping.where()});
      smoothing.sources.emplace_back(sides[1].string(), sides[1].where());
    }
  }
  recipe.smoothing = std::move(smoothing);
}

void read_modifier(const std::string& kind, const JsonField& modifier, Recipe& recipe) {
  modifier["block_size"].integer_or(1, 1, INT32_MAX);
  if (kind == "QuantizationModifier") {
    allow_only(modifier, {kProcedureFields, kQuantizationFields});
    read_quantization(modifier, false, recipe);
  } else if (kind == "GPTQModifier") {
    allow_only(modifier,
               {kProcedureFields, kQuantizationFields, kDampeningFields, {"actorder", "quantize"}});
    if (!modifier["quantize"].boolean_or(true)) modifier["quantize"].reject("must be true");
    read_quantization(modifier, true, recipe);
  } else if (kind == "SparseGPTModifier") {
    allow_only(modifier, {kProcedureFields,
                          kPruningFields,
                          kDampeningFields,
                          {"preserve_sparsity_mask", "quantize"}});
    read_pruning(modifier, PruneMethod::sparsegpt, recipe);
    if (modifier["quantize"].boolean_or(false)) add_gptq_for_earlier_schemes(modifier, recipe);
  } else if (kind == "WandaPruningModifier") {
    allow_only(modifier, {kProcedureFields, kPruningFields});
    read_pruning(modifier, PruneMethod::wanda, recipe);
  } else if (kind == "SmoothQuantModifier") {
    allow_only(modifier,
               {kProcedureFields, {"smoothing_strength", "algorithm", "ignore", "mappings"}});
    read_smoothing(modifier, recipe);
  } else if (kind == "ConstantPruningModifier") {
    allow_only(modifier, {{"targets", "start"}});  // Zeros are always kept.
    recipe.required_targets.push_back(scope_of(modifier));
  } else {
    modifier.reject(
        "is not supported; the modifiers are QuantizationModifier, GPTQModifier, "
        "SparseGPTModifier, WandaPruningModifier, SmoothQuantModifier and "
        "ConstantPruningModifier");
  }
}

void read_stage(const JsonField& stage, Recipe& recipe) {
  for (const auto& [name, group] : stage.members()) {
    if (name == "run_type") {
      if (is_training_stage(stage)) group.reject("is 'train'; finetune runs such a recipe");
      if (group.string() != "oneshot") group.reject("must be oneshot or train");
      continue;
    }
    if (!name.ends_with("_modifiers")) {
      group.reject("is no group of modifiers, whose name must end in _modifiers");
    }
    for (const auto& [kind, modifier] : group.members()) read_modifier(kind, modifier, recipe);
  }
}

// Training settings come from flags, as they came from arguments in SparseML.
void check_training_stage(const JsonField& stage) {
  for (const auto& [name, group] : stage.members()) {
    if (name == "run_type") continue;
    for (const auto& [kind, modifier] : group.members()) {
      if (kind != "ConstantPruningModifier") {
        modifier.reject(
            "is not supported in a training stage, which takes only ConstantPruningModifier; "
            "--teacher distils");
      }
      allow_only(modifier, {{"targets", "start"}});  // Training keeps every mask.
    }
  }
}

}  // namespace

Json parse_recipe_document(std::string_view text, const fs::path& path) {
  if (ascii_lower(path.extension().string()) == ".md")
    text = text.substr(0, text.find("\n---", text.find("---")));
  return strip_wrappers(parse_yaml(text, printable(path.string())));
}

Recipe parse_recipe(Json document, const std::string& where) {
  Recipe recipe{std::move(document)};
  for (const auto& [name, stage] : JsonField(recipe.document, where).members()) {
    if (name == "version") continue;
    if (name.find("_stage") == std::string::npos) {
      stage.reject("is not a stage: a stage's name ends in _stage");
    }
    read_stage(stage, recipe);
  }
  if (!recipe.smoothing && recipe.pruning_modifiers.empty() &&
      recipe.quantization_modifiers.empty()) {
    fail("{} has no modifier that compresses anything", where);
  }
  return recipe;
}

Recipe read_recipe(const fs::path& path) {
  return parse_recipe(read_recipe_document(path), printable(path.string()));
}

Json read_recipe_document(const fs::path& path) {
  return parse_recipe_document(read_file(path, limits::kConfigBytes), path);
}

std::vector<RecipePart> recipe_parts(const Json& document, const std::string& where) {
  std::vector<RecipePart> parts;
  for (const auto& [name, stage] : JsonField(document, where).members()) {
    if (name == "version") continue;
    const bool trains = is_training_stage(stage);
    if (trains) check_training_stage(stage);
    if (parts.empty() || trains || parts.back().trains) parts.push_back({trains, Json::Object()});
    parts.back().document.set(name, stage.json());
  }
  for (const RecipePart& part : parts) {
    if (!part.trains) parse_recipe(part.document, where);
  }
  return parts;
}

bool has_training_stage(const fs::path& path) {
  if (std::error_code unknown; !fs::is_regular_file(path, unknown)) return false;
  const Json document = read_recipe_document(path);
  return std::ranges::any_of(JsonField(document, printable(path.string())).members(),
                             [](const auto& member) { return is_training_stage(member.second); });
}

}  // namespace shardfit
