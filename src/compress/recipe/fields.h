// Helpers that the recipe parsers share to read and validate fields.
#pragma once

#include <algorithm>
#include <initializer_list>
#include <string_view>

#include "base/error.h"
#include "base/json.h"
#include "compress/recipe/recipe.h"

namespace shardfit {

using FieldNames = std::initializer_list<std::string_view>;

/// Rejects any field of `object` that is in none of the lists.
inline void allow_only(const JsonField& object, std::initializer_list<FieldNames> lists) {
  for (const auto& [name, field] : object.members()) {
    const auto has_name = [&key = name](FieldNames names) {
      return std::ranges::count(names, key) > 0;
    };
    if (std::ranges::any_of(lists, has_name)) continue;
    field.reject("is not supported");
  }
}

/// Rejects these fields unless they are null, false or empty. A saved recipe lists them even when
/// they are unused.
inline void require_unset(const JsonField& object, FieldNames names) {
  for (const std::string_view name : names) {
    const JsonField field = object[name];
    const bool is_unset = !field.given() || field.json() == Json(false) ||
                          field.json() == Json(Json::Object()) ||
                          field.json() == Json(Json::Array());
    if (!is_unset) field.reject("is not supported");
  }
}

inline bool is_training_stage(const JsonField& stage) {
  return stage.is<Json::Object>() && stage["run_type"].string_or("") == "train";
}

/// Parses one entry of `config_groups`.
std::pair<Scheme, LayerRecipe> read_config_group(const JsonField& group);
/// Whether `actorder` asks GPTQ to quantize the columns with the largest activations first.
bool read_act_order(const JsonField& actorder);
/// Rejects an unknown observer. A known observer is ignored, because shardfit searches for scales
/// in its own way.
void check_observer(const JsonField& observer);

}  // namespace shardfit
