// Builds safetensors files from raw tensors, including malformed ones.

#pragma once

#include <string>
#include <vector>

#include "base/json.h"

namespace shardfit::test {

struct RawTensor {
  std::string name;
  std::string dtype;
  std::vector<int64_t> shape;
  std::string bytes;
};

/// Returns the bytes of a safetensors file. The tensors are not validated.
inline std::string tensor_file(const std::vector<RawTensor>& tensors) {
  Json::Object entries;
  std::string data;
  for (const RawTensor& tensor : tensors) {
    const Json::Array offsets = {data.size(), data.size() + tensor.bytes.size()};
    entries.emplace_back(tensor.name, Json::Object{{"dtype", tensor.dtype},
                                                   {"shape", Json::array_of(tensor.shape)},
                                                   {"data_offsets", offsets}});
    data += tensor.bytes;
  }
  const std::string header = Json(std::move(entries)).dump();
  const uint64_t length = header.size();
  return std::string(reinterpret_cast<const char*>(&length), sizeof(length)) + header + data;
}

}  // namespace shardfit::test
