#include "compress/recipe/stages.h"

#include "base/strings.h"
#include "compress/recipe/fields.h"

namespace shardfit {
namespace {

// Training settings come from flags, as they came from arguments in SparseML.
void check_training_stage(const JsonField& stage) {
  for (const auto& [name, group] : stage.members()) {
    if (name == "run_type") continue;
    for (const auto& [kind, modifier] : group.members()) {
      if (kind != "ConstantPruningModifier") {
        modifier.reject(
            "is not supported in a training stage, which takes only ConstantPruningModifier; "
            "--teacher distils");
      }
      allow_only(modifier, {{"targets", "start"}});  // Training keeps every mask.
    }
  }
}

}  // namespace

std::vector<RecipePart> recipe_parts(const Json& document, const std::string& where) {
  std::vector<RecipePart> parts;
  for (const auto& [name, stage] : JsonField(document, where).members()) {
    if (name == "version") continue;
    const bool trains = is_training_stage(stage);
    if (trains) check_training_stage(stage);
    if (parts.empty() || trains || parts.back().trains) parts.push_back({trains, Json::Object()});
    parts.back().document.set(name, stage.json());
  }
  for (const RecipePart& part : parts) {
    if (!part.trains) parse_recipe(part.document, where);
  }
  return parts;
}

bool has_training_stage(const std::filesystem::path& path) {
  if (std::error_code unknown; !std::filesystem::is_regular_file(path, unknown)) return false;
  const Json document = read_recipe_document(path);
  return std::ranges::any_of(JsonField(document, printable(path.string())).members(),
                             [](const auto& member) { return is_training_stage(member.second); });
}

}  // namespace shardfit
