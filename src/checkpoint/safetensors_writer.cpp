#include "checkpoint/safetensors_writer.h"

#include <functional>
#include <numeric>

#include "base/error.h"

namespace shardfit {
namespace {

const char* dtype_of(Encoding encoding) {
  return encoding == Encoding::f32 ? "F32" : encoding == Encoding::f16 ? "F16" : "BF16";
}

}  // namespace

SafetensorsWriter::SafetensorsWriter(const fs::path& path, const std::vector<Tensor>& tensors,
                                     Json::Object metadata)
    : file_(path) {
  metadata.emplace_back("format", "pt");
  Json::Object entries = {{"__metadata__", std::move(metadata)}};
  for (const Tensor& tensor : tensors) {
    const uint64_t begin = declared_bytes_;
    const int64_t elements =
        std::reduce(tensor.shape.begin(), tensor.shape.end(), int64_t{1}, std::multiplies<>());
    declared_bytes_ += Matrix{tensor.encoding, 1, elements}.bytes();
    entries.emplace_back(tensor.name,
                         Json::Object{{"dtype", dtype_of(tensor.encoding)},
                                      {"shape", Json::array_of(tensor.shape)},
                                      {"data_offsets", Json::Array{begin, declared_bytes_}}});
  }
  std::string header = Json(std::move(entries)).dump();
  header.resize(round_up(header.size(), 8), ' ');  // Readers that map the file want it aligned.
  const uint64_t length = header.size();
  file_.write({reinterpret_cast<const char*>(&length), sizeof(length)});
  file_.write(header);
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
