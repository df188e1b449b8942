#include "checkpoint/safetensors/stream_writer.h"

#include "base/error.h"

namespace shardfit {

std::string safetensors_header(const std::vector<TensorInfo>& tensors, Json::Object metadata) {
  metadata.emplace_back("format", "pt");
  // Entries are printed one by one, as a tree of all would take many times the memory of the text.
  std::string text = R"({"__metadata__":)" + Json(std::move(metadata)).dump();
  uint64_t at = 0;
  for (const TensorInfo& tensor : tensors) {
    const Json entry = Json::Object{{"dtype", tensor.dtype},
                                    {"shape", Json::array_of(tensor.shape)},
                                    {"data_offsets", Json::Array{at, at + tensor.bytes}}};
    text += fmt::format(",{}:{}", Json(tensor.name).dump(), entry.dump());
    at += tensor.bytes;
  }
  text += '}';
  text.resize(round_up(text.size(), 8), ' ');  // Readers that map the file want it aligned.
  const uint64_t length = text.size();
  return std::string(reinterpret_cast<const char*>(&length), sizeof(length)) + text;
}

SafetensorsWriter::SafetensorsWriter(const fs::path& path, const std::vector<Tensor>& tensors,
                                     Json::Object metadata)
    : file_(path) {
  std::vector<TensorInfo> declared;
  for (const Tensor& tensor : tensors) {
    const uint64_t bytes = Matrix{tensor.encoding, 1, element_count(tensor.shape)}.bytes();
    declared.push_back({tensor.name, unquantized_dtype(tensor.encoding), tensor.shape, 0, bytes});
    declared_bytes_ += bytes;
  }
  file_.write(safetensors_header(declared, std::move(metadata)));
}

void SafetensorsWriter::write(std::span<const std::byte> bytes) {
  file_.write({reinterpret_cast<const char*>(bytes.data()), bytes.size()});
  written_bytes_ += bytes.size();
}

void SafetensorsWriter::commit() {
  if (written_bytes_ != declared_bytes_) {
    fail<Error>("{} bytes of tensors were written, but {} were declared", written_bytes_,
                declared_bytes_);
  }
  file_.commit();
}

}  // namespace shardfit
