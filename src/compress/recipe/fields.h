// Helpers that the recipe parsers share to read and validate fields.
#pragma once

#include <algorithm>
#include <initializer_list>
#include <string_view>

#include "base/error.h"
#include "base/json.h"
#include "checkpoint/config_fields.h"
#include "checkpoint/tensor_roles.h"
#include "compress/recipe/recipe.h"

namespace shardfit {

inline void allow_only(const JsonField& object, std::initializer_list<Words> lists) {
  for (const auto& [name, field] : object.members()) {
    const auto has_name = [&key = name](Words names) { return is_one_of(key, names); };
    if (std::ranges::none_of(lists, has_name)) field.reject("is not supported");
  }
}

/// Rejects these fields unless they are null, false or empty.
inline void require_unset(const JsonField& object, Words names) {
  for (const std::string_view name : names) {
    if (!is_unset(object[name])) object[name].reject("is not supported");
  }
}

std::pair<Scheme, LayerRecipe> read_config_group(const JsonField& group);
/// Whether `actorder` asks GPTQ to quantize the columns with the largest activations first.
bool read_act_order(const JsonField& actorder);
/// Rejects an unknown observer. A known observer is ignored, because shardfit searches for scales
/// in its own way.
void check_observer(const JsonField& observer);

}  // namespace shardfit
