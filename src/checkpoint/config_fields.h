// Lookups that the readers of config.json, adapter configs and recipes share.
#pragma once

#include "base/json.h"

namespace shardfit {

/// This config key marks an unquantized model that was fine-tuned from quantized weights. The value
/// is the `code_type` of those weights, such as "int4". Quantizing the model to that type again
/// would round away the fine-tuning update.
constexpr const char* kTrainedFromKey = "shardfit_trained_from";

/// Returns the part of config.json that sets `key`. This is normally the top level. If the top
/// level lacks the key and the model is multimodal, it is `text_config`.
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
