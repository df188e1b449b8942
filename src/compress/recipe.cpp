#include "compress/recipe.h"

#include <algorithm>
#include <set>

#include "base/error.h"
#include "base/strings.h"

namespace shardfit {
namespace {

std::optional<int64_t> block_of(std::string_view name) {
  for (const std::string_view segment : split(name, '.')) {
    if (const auto number = parse_integer(segment)) return number;
  }
  return std::nullopt;
}

enum class Match { name, regex, module_class, none };

// Guesses from the end of a transformers class name whether that class contains the layer.
bool is_of_class(std::string_view name, const Conversion& conversion) {
  if (name == "Linear" || name == "__ALL_PRUNABLE__") return true;
  if (conversion.role == TensorRole::lm_head) return false;
  const bool attends = conversion.name.find("attn.") != std::string::npos;
  if (name.ends_with("Attention")) return attends;
  if (name.ends_with("MLP") || name.ends_with("MoeBlock")) return !attends;
  if (name == "Conv1D" || name == "GPT2Block") return conversion.role == TensorRole::conv1d;
  return name == "__ALL__" || name.ends_with("DecoderLayer");
}

Match match(const ModulePattern& pattern, const Conversion& conversion) {
  if (names_or_holds(pattern, conversion.name))
    return pattern.is_regex() ? Match::regex : Match::name;
  return !pattern.is_regex() && is_of_class(pattern.text(), conversion) ? Match::module_class
                                                                        : Match::none;
}

/// As in compressed-tensors, an exact name wins, then the alphabetically first regex, then a class.
using Rank = std::pair<Match, std::string>;

Rank best_match(const std::vector<ModulePattern>& patterns, const Conversion& conversion) {
  Rank best{Match::none, ""};
  for (const ModulePattern& pattern : patterns) {
    best = std::min(best, {match(pattern, conversion), pattern.is_regex() ? pattern.text() : ""});
  }
  return best;
}

void check_scope(const Recipe::Scope& scope, const Selection& selection, bool takes_head) {
  for (const ModulePattern& target : scope.targets) {
    const auto is_hit = [&](const Conversion& conversion) {
      return (conversion.role <= TensorRole::stacked_experts ||
              (takes_head && conversion.role == TensorRole::lm_head)) &&
             match(target, conversion) != Match::none;
    };
    if ((takes_head && target.text() == "lm_head") ||
        std::ranges::any_of(selection.conversions, is_hit))
      continue;
    fail("{}: the target {} matches no linear layer of {}", scope.where, quote(target.text()),
         takes_head ? "the model" : "a block");
  }
}

}  // namespace

bool Recipe::Scope::covers(const Conversion& conversion) const {
  return best_match(targets, conversion).first != Match::none &&
         best_match(ignore, conversion).first == Match::none;
}

bool Recipe::needs_data() const {
  return smoothing || !prunes.empty() || !solves.empty() ||
         std::ranges::any_of(quantizes, &Treatment::needs_data, &Quantize::treatment);
}

void Recipe::apply(Conversion& conversion) const {
  Rank best{Match::none, ""};
  for (const Quantize& step : quantizes) {
    const Rank found = best_match(step.scope.targets, conversion);
    if (!step.scope.covers(conversion) || found > best) continue;
    best = found;
    conversion.scheme = step.scheme;
    conversion.treatment = step.treatment;
  }
  if (conversion.role == TensorRole::lm_head) {
    conversion.treatment = {};
    return;
  }
  for (const Solve& step : solves) {
    if (!step.scope.covers(conversion)) continue;
    conversion.treatment.gptq = true;
    conversion.treatment.dampening = step.dampening;
    conversion.treatment.reorders = step.reorders;
  }
  for (const Prune& step : prunes) {
    const size_t block = step.by_block.size() == 1 ? 0 : block_of(conversion.name).value_or(0);
    if (step.scope.covers(conversion) && block < step.by_block.size() &&
        step.by_block[block].sparsity > 0) {
      if (conversion.treatment.pruning) {
        fail("two of the recipe's modifiers would prune {}; keep one", conversion.module());
      }
      conversion.treatment.pruning = step.by_block[block];
    }
  }
}

void Recipe::check_targets(const Selection& selection) const {
  int64_t blocks = 0;
  for (const Conversion& conversion : selection.conversions) {
    if (conversion.role <= TensorRole::stacked_experts)
      blocks = std::max(blocks, block_of(conversion.name).value_or(0) + 1);
  }
  for (const Prune& step : prunes) {
    check_scope(step.scope, selection, false);
    if (step.by_block.size() == 1 || std::ssize(step.by_block) == blocks) continue;
    fail("{}: 'sparsity' lists {} blocks, but the model has {}", step.scope.where,
         step.by_block.size(), blocks);
  }
  for (const Quantize& step : quantizes) check_scope(step.scope, selection, true);
  for (const Solve& step : solves) check_scope(step.scope, selection, true);
  for (const Scope& scope : mentions) check_scope(scope, selection, false);
}

std::vector<std::string> Recipe::warnings(const Selection& selection) const {
  std::set<std::string> lines;
  const auto check = [&](const Scope& scope) {
    for (const ModulePattern& pattern : scope.ignore) {
      const auto is_hit = [&](const Conversion& some) {
        return match(pattern, some) != Match::none;
      };
      // A tied LM head has no matrix of its own.
      if (pattern.text().ends_with("lm_head") || std::ranges::any_of(selection.conversions, is_hit))
        continue;
      lines.insert(fmt::format("the recipe's ignore {} matches no module with a matrix",
                               quote(pattern.text())));
    }
  };
  std::ranges::for_each(prunes, check, &Prune::scope);
  std::ranges::for_each(quantizes, check, &Quantize::scope);
  std::ranges::for_each(solves, check, &Solve::scope);
  return {lines.begin(), lines.end()};
}

}  // namespace shardfit
