// Fuzzes the JSON parser. Any accepted input must survive a round trip through `dump`.

#include <cstdlib>

#include "base/json.h"
#include "base/strings.h"
#include "shardfit/error.h"

using shardfit::Json;

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  Json json;
  try {
    json = Json::parse({reinterpret_cast<const char*>(data), size}, "input");
  } catch (const shardfit::InputError& error) {
    if (!shardfit::is_utf8(error.what())) std::abort();
    return 0;
  }
  if (Json::parse(json.dump(), "output") != json) std::abort();
  return 0;
}
