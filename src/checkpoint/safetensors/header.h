// Parses and validates safetensors headers and the index of a sharded checkpoint.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "base/file.h"
#include "quant/matrix.h"

namespace shardfit {

struct TensorInfo {
  std::string name;
  std::string dtype;  ///< As safetensors spells it, such as "BF16".
  std::vector<int64_t> shape;
  uint64_t offset = 0;  ///< In bytes from the start of the file.
  uint64_t bytes = 0;
  int shard = 0;
};

int64_t element_count(const std::vector<int64_t>& shape);
/// Formats a shape as "[2, 3]", for messages.
std::string shape_text(const std::vector<int64_t>& shape);

std::optional<Encoding> encoding_of_dtype(std::string_view dtype);
/// `encoding` must be f32, f16 or bf16.
const char* unquantized_dtype(Encoding encoding);

/// Returns the length of the header including its 8-byte prefix. `start` holds the first bytes of
/// the file.
uint64_t safetensors_header_end(std::string_view start, uint64_t file_bytes,
                                std::string_view where);

/// Returns the tensors in file order. `header` holds the file up to `safetensors_header_end`. The
/// tensors must fill the rest of the file exactly.
std::vector<TensorInfo> parse_safetensors_header(std::string_view header, uint64_t file_bytes,
                                                 std::string_view where);

std::vector<TensorInfo> read_safetensors_header(const File& file);

/// The contents of `model.safetensors.index.json`.
struct ShardIndex {
  /// Sorted file names. All are inside the model's folder.
  std::vector<std::string> files;
  /// Each tensor's name and the index of its shard in `files`.
  std::vector<std::pair<std::string, int>> tensors;
};
ShardIndex parse_shard_index(std::string_view json, std::string_view where);

}  // namespace shardfit
