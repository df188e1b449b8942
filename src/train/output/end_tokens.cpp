#include "train/output/end_tokens.h"

#include <algorithm>

#include "base/json.h"
#include "base/limits.h"
#include "base/python_json.h"
#include "base/strings.h"
#include "checkpoint/config_fields.h"
#include "checkpoint/writer/file_names.h"

namespace shardfit::train {
namespace {

/// Returns whether the settings have changed. New tokens come first, as in transformers' Trainer.
bool add_to_settings(Json& settings, std::span<const TokenId> tokens, const Json& fallback) {
  const Json* given = settings.find("eos_token_id");
  const Json old = given != nullptr && !given->is_null() ? *given : fallback;
  Json::Array known;
  if (const auto* list = old.get_if<Json::Array>()) {
    known = *list;
  } else if (!old.is_null()) {
    known = {old};
  }
  Json::Array all;
  for (const TokenId token : tokens) {
    if (std::ranges::count(known, Json(token)) == 0) all.emplace_back(token);
  }
  if (all.empty()) return false;
  all.insert(all.end(), known.begin(), known.end());
  settings.set("eos_token_id", all.size() == 1 ? all.front() : Json(all));
  return true;
}

}  // namespace

void add_end_tokens(const fs::path& folder, std::span<const TokenId> tokens) {
  if (tokens.empty()) return;
  Json inherited;
  for (const char* name : {kModelConfigFile, kGenerationConfigFile}) {
    if (!fs::exists(folder / name)) continue;
    Json settings = read_python_json(folder / name, limits::kConfigBytes);
    const JsonField root(settings, printable((folder / name).string()));
    if (const JsonField own = section_with(root, "eos_token_id")["eos_token_id"]; own.given())
      inherited = own.json();
    if (add_to_settings(settings, tokens, inherited))
      write_file(folder / name, settings.dump(2) + "\n");
  }
}

}  // namespace shardfit::train
