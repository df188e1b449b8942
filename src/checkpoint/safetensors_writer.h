#pragma once

#include <span>
#include <string>
#include <vector>

#include "base/file.h"
#include "base/json.h"
#include "checkpoint/safetensors.h"
#include "encoding/matrix.h"

namespace shardfit {

int64_t element_count(const std::vector<int64_t>& shape);
/// Of an encoding that is not quantized.
const char* plain_dtype(Encoding encoding);

/// The start of a file that holds these tensors in this order. The values of `metadata` are
/// strings.
std::string safetensors_header(const std::vector<TensorInfo>& tensors, Json::Object metadata = {});

/// Writes a safetensors file as a stream: the tensors are declared, then their bytes follow in that
/// order. The file appears at `commit`.
class SafetensorsWriter {
 public:
  struct Tensor {
    std::string name;
    Encoding encoding = Encoding::f32;
    std::vector<int64_t> shape;
  };

  SafetensorsWriter(const fs::path& path, const std::vector<Tensor>& tensors,
                    Json::Object metadata = {});

  void write(std::span<const std::byte> bytes);
  void commit();

 private:
  AtomicFile file_;
  uint64_t declared_bytes_ = 0;
  uint64_t written_bytes_ = 0;
};

}  // namespace shardfit
