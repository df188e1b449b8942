#pragma once

#include <algorithm>
#include <initializer_list>
#include <string_view>

#include "base/error.h"
#include "base/json.h"
#include "compress/recipe.h"

namespace shardfit {

using FieldNames = std::initializer_list<std::string_view>;

/// Refuses any other field.
inline void allow_only(const JsonField& object, std::initializer_list<FieldNames> lists) {
  for (const auto& [name, field] : object.members()) {
    const auto has_it = [&key = name](FieldNames names) {
      return std::ranges::count(names, key) > 0;
    };
    if (std::ranges::any_of(lists, has_it)) continue;
    field.reject("is not supported");
  }
}

/// Refuses these fields unless they ask for nothing: a saved recipe lists them all the same.
inline void require_idle(const JsonField& object, FieldNames names) {
  for (const std::string_view name : names) {
    const JsonField field = object[name];
    const bool is_idle = !field.given() || field.json() == Json(false) ||
                         field.json() == Json(Json::Object()) ||
                         field.json() == Json(Json::Array());
    if (!is_idle) field.reject("is not supported");
  }
}

inline bool is_training_stage(const JsonField& stage) {
  return stage.is<Json::Object>() && stage["run_type"].string_or("") == "train";
}

/// The scheme and treatment of one of `config_groups`.
std::pair<Scheme, Treatment> read_config_group(const JsonField& group);
/// Whether `actorder` takes the most active inputs first.
bool reads_as_reordering(const JsonField& actorder);
/// Refuses an unknown one. All the known ones give way to our own search for scales.
void check_observer(const JsonField& observer);

}  // namespace shardfit
