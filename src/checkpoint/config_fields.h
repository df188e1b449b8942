// Lookups that the readers of config.json, adapter configs and recipes share.
#pragma once

#include "base/json.h"

namespace shardfit {

/// Returns the part of config.json that sets `key`. That is the top level, unless a multimodal
/// wrapper leaves the key to its `text_config`.
inline JsonField section_with(const JsonField& config, std::string_view key) {
  const JsonField text = config["text_config"];
  return !config[key].given() && text.is<Json::Object>() ? text : config;
}

/// Whether an option is absent, null, false or empty. Saved configs list their unused options too.
inline bool is_unset(const JsonField& option) {
  return !option.given() || option.json() == false || option.json() == Json::Array() ||
         option.json() == Json::Object();
}

}  // namespace shardfit
