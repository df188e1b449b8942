// Fuzzes the parser of compression recipes, in YAML and in Markdown.

#include "compress/recipe/recipe.h"
#include "shardfit/error.h"

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  const std::string_view text(reinterpret_cast<const char*>(data), size);
  try {
    const char* name = size % 2 == 0 ? "recipe.yaml" : "recipe.md";
    shardfit::parse_recipe(shardfit::parse_recipe_document(text, name), name);
  } catch (const shardfit::InputError&) {
    return 0;
  }
  return 0;
}
