#include "compress/recipe/layer_recipe.h"

#include <charconv>

#include "base/error.h"
#include "base/strings.h"
#include "checkpoint/tensor_roles.h"

namespace shardfit {

Pruning Pruning::parse(std::string_view text, std::string_view where) {
  constexpr int64_t kMaxNmGroupSize = 64;
  text = trim(text);
  if (const std::vector<std::string_view> sides = split(text, ':'); sides.size() == 2) {
    const int64_t zeros = parse_integer(sides[0]).value_or(0);
    const int64_t group_size = parse_integer(sides[1]).value_or(0);
    if (zeros > 0 && zeros < group_size && group_size <= kMaxNmGroupSize) {
      return {static_cast<double>(zeros) / static_cast<double>(group_size), group_size};
    }
  }
  double zero_fraction = 0;
  const char* end = text.data() + text.size();
  if (std::from_chars(text.data(), end, zero_fraction).ptr == end && zero_fraction > 0 &&
      zero_fraction < 1)
    return {zero_fraction};
  fail("{} is {}, but must be a share of zeros between 0 and 1, or N:M such as 2:4", where,
       quote(text));
}

std::pair<Scheme, LayerRecipe> find_preset(std::string_view name, int64_t group,
                                           std::string_view flag) {
  if (ascii_lower(name) != "fp8") return {find_scheme(name, group, flag), {}};
  return {find_scheme("FP8_DYNAMIC", group, flag),
          {.per_tensor_scale = true, .static_input_scale = true}};
}

bool matches_weight_or_parent(const ModulePattern& pattern, std::string_view weight) {
  if (!pattern.is_regex()) return (std::string(weight) + ".").starts_with(pattern.text() + ".");
  if (pattern.matches_name(parent_of(weight))) return true;
  if (pattern.text().find("weight") != std::string::npos) return pattern.matches_name(weight);
  // A look-ahead that excludes a layer could still match the layer's parent.
  if (pattern.text().find("(?") != std::string::npos) return false;
  for (size_t dot = weight.find('.'); dot != std::string_view::npos;
       dot = weight.find('.', dot + 1)) {
    if (pattern.matches_name(weight.substr(0, dot))) return true;
  }
  return false;
}

double checked_fraction(std::string_view name, double value) {
  if (value >= 0 && value <= 1) return value;
  fail("{} is {}, but must be from 0 to 1", name, value);
}

}  // namespace shardfit
