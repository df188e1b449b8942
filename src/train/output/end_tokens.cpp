#include "train/output/end_tokens.h"

#include <algorithm>

#include "base/limits.h"
#include "base/python_json.h"
#include "base/strings.h"
#include "checkpoint/config_fields.h"
#include "checkpoint/writer/file_names.h"

namespace shardfit::train {

void add_end_tokens(const fs::path& folder, std::span<const TokenId> tokens) {
  if (tokens.empty()) return;
  Json::Array known;  // A file without the key inherits the tokens of the file before it.
  for (const char* name : {kModelConfigFile, kGenerationConfigFile}) {
    if (!fs::exists(folder / name)) continue;
    Json settings = read_python_json(folder / name, limits::kConfigBytes);
    const JsonField root(settings, printable((folder / name).string()));
    if (const JsonField own = section_with(root, "eos_token_id")["eos_token_id"]; own.given()) {
      known.clear();
      for (const JsonField& token : one_or_many(own)) known.push_back(token.json());
    }
    Json::Array all;  // New tokens come first, as in transformers' Trainer.
    for (const TokenId token : tokens) {
      if (std::ranges::count(known, Json(token)) == 0) all.emplace_back(token);
    }
    if (all.empty()) continue;
    all.insert(all.end(), known.begin(), known.end());
    settings.set("eos_token_id", all.size() == 1 ? all.front() : Json(all));
    write_file(folder / name, settings.dump(2) + "\n");
  }
}

}  // namespace shardfit::train
