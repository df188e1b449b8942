// Fuzzes the parser of byte sizes such as "128MiB".

#include <cstdlib>

#include "shardfit/error.h"
#include "shardfit/size.h"

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  uint64_t bytes = 0;
  try {
    bytes = shardfit::parse_size({reinterpret_cast<const char*>(data), size});
  } catch (const shardfit::InputError&) {
    return 0;
  }
  if (shardfit::parse_size(std::to_string(bytes)) != bytes) std::abort();
  return 0;
}
