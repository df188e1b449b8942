#include "compress/recipe.h"
#include "shardfit/error.h"

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  try {
    shardfit::parse_recipe({reinterpret_cast<const char*>(data), size}, "the recipe");
  } catch (const shardfit::InputError&) {
    return 0;
  }
  return 0;
}
