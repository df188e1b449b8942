// Writes one safetensors file sequentially.
#pragma once

#include <span>
#include <string>
#include <vector>

#include "base/file.h"
#include "base/json.h"
#include "checkpoint/safetensors/header.h"

namespace shardfit {

/// Returns the length prefix and header of a file that holds these tensors in this order. The
/// values of `metadata` must be strings.
std::string safetensors_header(const std::vector<TensorInfo>& tensors, Json::Object metadata = {});

/// The constructor declares the tensors, and their bytes must follow in the same order. The file
/// appears only at `commit`.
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
