// Reads the input as a safetensors file and as a shard index.

#include <cstdlib>

#include "checkpoint/safetensors/header.h"
#include "shardfit/error.h"

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  using namespace shardfit;
  const std::string_view bytes(reinterpret_cast<const char*>(data), size);
  try {
    const bool is_index = bytes.starts_with("{\"");
    if (is_index) {
      for (const std::string& file : parse_shard_index(bytes, "index").files) {
        if (file.starts_with('/') || ("/" + file + "/").find("/../") != std::string::npos)
          std::abort();
      }
      return 0;
    }
    const uint64_t end = safetensors_header_end(bytes, size, "file");
    for (const TensorInfo& tensor : parse_safetensors_header(bytes.substr(0, end), size, "file")) {
      if (tensor.offset < end || tensor.offset > size || tensor.bytes > size - tensor.offset)
        std::abort();
    }
  } catch (const InputError&) {
    return 0;
  }
  return 0;
}
