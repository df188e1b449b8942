#include "compress/recipe/recipe.h"

#include <algorithm>
#include <set>

#include "base/error.h"

namespace shardfit {
namespace {

enum class Match { name, regex, module_class, none };

// Guesses from the end of a transformers class name whether that class contains the layer.
bool is_of_class(std::string_view name, const TensorConversion& conversion) {
  if (name == "Linear" || name == "__ALL_PRUNABLE__") return true;
  if (conversion.is_lm_head()) return false;
  const bool is_attention = conversion.name.find("attn.") != std::string::npos ||
                            conversion.name.find(".attention.") != std::string::npos;
  if (name.ends_with("Attention")) return is_attention;
  if (name.ends_with("MLP") || name.ends_with("MoeBlock")) return !is_attention;
  if (name == "Conv1D" || name == "GPT2Block") return conversion.role == TensorRole::conv1d;
  return name == "__ALL__" || name.ends_with("DecoderLayer") || name == "GPTNeoXLayer";
}

Match match(const ModulePattern& pattern, const TensorConversion& conversion) {
  if (matches_weight_or_parent(pattern, conversion.name))
    return pattern.is_regex() ? Match::regex : Match::name;
  return !pattern.is_regex() && is_of_class(pattern.text(), conversion) ? Match::module_class
                                                                        : Match::none;
}

/// As in compressed-tensors, an exact name wins, then the alphabetically first regex, then a class.
using MatchPriority = std::pair<Match, std::string>;

MatchPriority best_match(const std::vector<ModulePattern>& patterns,
                         const TensorConversion& conversion) {
  MatchPriority best{Match::none, ""};
  for (const ModulePattern& pattern : patterns) {
    best = std::min(best, {match(pattern, conversion), pattern.is_regex() ? pattern.text() : ""});
  }
  return best;
}

void check_scope(const Recipe::Scope& scope, const WeightSelection& selection,
                 bool allows_lm_head) {
  for (const ModulePattern& target : scope.targets) {
    const auto is_hit = [&](const TensorConversion& conversion) {
      return (conversion.is_in_block() || (allows_lm_head && conversion.is_lm_head())) &&
             match(target, conversion) != Match::none;
    };
    if ((allows_lm_head && target.text() == "lm_head") ||
        std::ranges::any_of(selection.conversions, is_hit))
      continue;
    fail("{}: the target {} matches no linear layer of {}", scope.where, quote(target.text()),
         allows_lm_head ? "the model" : "a block");
  }
}

}  // namespace

bool Recipe::Scope::covers(const TensorConversion& conversion) const {
  return best_match(targets, conversion).first != Match::none &&
         best_match(ignore, conversion).first == Match::none;
}

bool Recipe::needs_data() const {
  return smoothing || !pruning_modifiers.empty() || !gptq_modifiers.empty() ||
         std::ranges::any_of(quantization_modifiers, &LayerRecipe::needs_data,
                             &QuantizationModifier::layer_recipe);
}

void Recipe::apply(TensorConversion& conversion) const {
  MatchPriority best{Match::none, ""};
  for (const QuantizationModifier& modifier : quantization_modifiers) {
    const MatchPriority found = best_match(modifier.scope.targets, conversion);
    if (!modifier.scope.covers(conversion) || found > best) continue;
    best = found;
    conversion.scheme = modifier.scheme;
    conversion.layer_recipe = modifier.layer_recipe;
  }
  if (conversion.is_lm_head()) {
    conversion.layer_recipe = {};
    return;
  }
  for (const GptqModifier& modifier : gptq_modifiers) {
    if (!modifier.scope.covers(conversion)) continue;
    conversion.layer_recipe.gptq = true;
    conversion.layer_recipe.dampening = modifier.dampening;
    conversion.layer_recipe.act_order = modifier.act_order;
  }
  for (const PruningModifier& modifier : pruning_modifiers) {
    const size_t block =
        modifier.by_block.size() == 1 ? 0 : first_index_in(conversion.name).value_or(0);
    if (modifier.scope.covers(conversion) && block < modifier.by_block.size() &&
        modifier.by_block[block].sparsity > 0) {
      if (conversion.layer_recipe.pruning) {
        fail("two of the recipe's modifiers would prune {}; keep one", conversion.module());
      }
      conversion.layer_recipe.pruning = modifier.by_block[block];
    }
  }
}

void Recipe::check_targets(const WeightSelection& selection) const {
  int64_t blocks = 0;
  for (const TensorConversion& conversion : selection.conversions) {
    if (conversion.is_in_block())
      blocks = std::max(blocks, first_index_in(conversion.name).value_or(0) + 1);
  }
  for (const PruningModifier& modifier : pruning_modifiers) {
    check_scope(modifier.scope, selection, false);
    if (modifier.by_block.size() == 1 || std::ssize(modifier.by_block) == blocks) continue;
    fail("{}: 'sparsity' lists {} blocks, but the model has {}", modifier.scope.where,
         modifier.by_block.size(), blocks);
  }
  for (const QuantizationModifier& modifier : quantization_modifiers)
    check_scope(modifier.scope, selection, true);
  for (const GptqModifier& modifier : gptq_modifiers) check_scope(modifier.scope, selection, true);
  for (const Scope& scope : required_targets) check_scope(scope, selection, false);
}

std::vector<std::string> Recipe::warnings(const WeightSelection& selection) const {
  std::set<std::string> lines;
  const auto check = [&](const Scope& scope) {
    for (const ModulePattern& pattern : scope.ignore) {
      const auto is_hit = [&](const TensorConversion& item) {
        return match(pattern, item) != Match::none;
      };
      // A tied LM head has no matrix of its own.
      if (pattern.text().ends_with("lm_head") || std::ranges::any_of(selection.conversions, is_hit))
        continue;
      lines.insert(fmt::format("the recipe's ignore {} matches no module with a matrix",
                               quote(pattern.text())));
    }
  };
  std::ranges::for_each(pruning_modifiers, check, &PruningModifier::scope);
  std::ranges::for_each(quantization_modifiers, check, &QuantizationModifier::scope);
  std::ranges::for_each(gptq_modifiers, check, &GptqModifier::scope);
  return {lines.begin(), lines.end()};
}

}  // namespace shardfit
