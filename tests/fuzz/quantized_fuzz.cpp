// Fuzzes the readers of quantized checkpoints. The first line is config.json. Each other line is a
// tensor, "NAME DTYPE SHAPE VALUES", where SHAPE and VALUES are comma-separated. The values repeat
// to fill the tensor. Every quantized weight is then dequantized.

#include "base/strings.h"
#include "checkpoint/formats/weight_reader.h"
#include "support/scratch.h"
#include "support/tensor_file.h"

namespace shardfit::test {
namespace {

std::vector<int64_t> numbers(std::string_view text) {
  std::vector<int64_t> all;
  for (const std::string_view part : split(text, ','))
    all.push_back(parse_integer(part).value_or(1));
  return all;
}

RawTensor tensor_of(std::string_view line) {
  std::vector<std::string_view> words = split(line, ' ');
  words.resize(4, "1");
  RawTensor tensor{std::string(words[0]), std::string(words[1]), numbers(words[2])};
  const size_t item_bytes = words[1].ends_with("64")   ? 8
                            : words[1].ends_with("32") ? 4
                            : words[1].ends_with("16") ? 2
                                                       : 1;
  uint64_t count = 1;
  for (const int64_t size : tensor.shape) count *= size;
  const std::vector<int64_t> values = numbers(words[3]);
  for (uint64_t i = 0; i < std::min<uint64_t>(count, 4096); ++i) {
    tensor.bytes.append(reinterpret_cast<const char*>(&values[i % values.size()]), item_bytes);
  }
  return tensor;
}

void read_all(std::string_view input) {
  static const ScratchFolder folder;
  const std::vector<std::string_view> lines = split(trim(input), '\n');
  const Json json = Json::parse(lines.front(), "config");
  const QuantizationConfig config = read_quantization_config({json, "config"});
  std::vector<RawTensor> tensors;
  for (const std::string_view line : std::span(lines).subspan(1))
    tensors.push_back(tensor_of(line));
  folder.write("model.safetensors", tensor_file(tensors));

  const Checkpoint checkpoint(hub::open_source(folder.path(), "", {}));
  const std::vector<File> files = checkpoint.fetch();
  for (const StoredWeight& weight : quantized_weights(checkpoint, config)) {
    const Range rows{weight.matrix.rows / 3, weight.matrix.rows};
    const Matrix part = weight.matrix.slice(rows);
    std::vector<std::byte> packed(part.bytes());
    WeightReader(weight, files).read(rows, packed.data());
    std::vector<float> tile(part.rows * part.columns);
    decode_tile(part, packed.data(), {0, part.rows}, {0, part.columns}, tile.data());
  }
}

}  // namespace
}  // namespace shardfit::test

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  try {
    shardfit::test::read_all({reinterpret_cast<const char*>(data), size});
  } catch (const shardfit::InputError&) {
    return 0;
  }
  return 0;
}
