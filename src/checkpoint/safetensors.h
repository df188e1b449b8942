#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "base/file.h"
#include "encoding/matrix.h"

namespace shardfit {

struct TensorInfo {
  std::string name;
  std::string dtype;  ///< As the format spells it: "BF16".
  std::vector<int64_t> shape;
  uint64_t offset = 0;  ///< From the start of its file.
  uint64_t bytes = 0;
  int shard = 0;
};

/// "[2, 3]", for messages.
std::string shape_text(const std::vector<int64_t>& shape);

std::optional<Encoding> encoding_of_dtype(std::string_view dtype);

/// The length of the header together with its 8-byte prefix, from the first bytes of the file.
uint64_t safetensors_header_end(std::string_view start, uint64_t file_bytes,
                                std::string_view where);

/// `header` is the file up to `safetensors_header_end`. The tensors, returned in file order, must
/// fill the rest of the file exactly.
std::vector<TensorInfo> parse_safetensors_header(std::string_view header, uint64_t file_bytes,
                                                 std::string_view where);

/// Both of those, for a file at hand.
std::vector<TensorInfo> read_safetensors_header(const File& file);

/// The contents of `model.safetensors.index.json`.
struct ShardIndex {
  std::vector<std::string> files;                    ///< Sorted, and all inside the model's folder.
  std::vector<std::pair<std::string, int>> tensors;  ///< A name and its place in `files`.
};
ShardIndex parse_shard_index(std::string_view json, std::string_view where);

}  // namespace shardfit
