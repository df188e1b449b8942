// Lookups that the readers of config.json, adapter configs and recipes share.
#pragma once

#include "base/json.h"

namespace shardfit {

/// This config key marks an unquantized model that was fine-tuned from quantized weights. Its value
/// is their `code_type`, such as "int4". Quantizing the model the same way again would round away
/// what it learned.
constexpr const char* kTrainedFromKey = "shardfit_trained_from";

/// Returns the part of config.json that sets `key`. That is the top level, unless a multimodal
/// wrapper leaves the key to its `text_config`.
inline JsonField section_with(const JsonField& config, std::string_view key) {
  const JsonField text = config["text_config"];
  return !config[key].given() && text.is<Json::Object>() ? text : config;
}

/// Returns the values of a field that holds one value or a list of them.
inline std::vector<JsonField> one_or_many(const JsonField& field) {
  return field.is<Json::Array>() ? field.items() : std::vector{field};
}

/// Whether an option is absent, null, false or empty. Saved configs list their unused options too.
inline bool is_unset(const JsonField& option) {
  return !option.given() || option.json() == false || option.json() == Json::Array() ||
         option.json() == Json::Object();
}

}  // namespace shardfit
