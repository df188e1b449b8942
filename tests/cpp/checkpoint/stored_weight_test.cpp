// Tests the reading of each quantized checkpoint format, and the matching of module names.
#include <numeric>

#include "base/error.h"
#include "checkpoint/formats/weight_reader.h"
#include "checkpoint/module_names.h"
#include "support/scratch.h"
#include "support/tensor_file.h"

namespace shardfit::test {
namespace {

using testing::Each;
using testing::ElementsAre;

template <typename T>
std::string repeated(std::vector<T> values, size_t times = 1) {
  std::string bytes;
  for (size_t i = 0; i < times; ++i) {
    bytes.append(reinterpret_cast<const char*>(values.data()), values.size() * sizeof(T));
  }
  return bytes;
}

/// A checkpoint of one quantized weight.
class OneWeight {
 public:
  OneWeight(const std::string& config, const std::vector<RawTensor>& tensors) {
    folder_.write("model.safetensors", tensor_file(tensors));
    const Checkpoint checkpoint(hub::open_source(folder_.path(), "", {}));
    const Json json = Json::parse(R"({"quantization_config": )" + config + "}", "config");
    weight_ = quantized_weights(checkpoint, read_quantization_config({json, "config"})).at(0);
    files_ = checkpoint.fetch();
  }

  const Matrix& matrix() const { return weight_.matrix; }

  std::vector<float> values(Range rows) const {
    const Matrix part = matrix().slice(rows);
    std::vector<std::byte> packed(part.bytes());
    WeightReader(weight_, files_).read(rows, packed.data());
    std::vector<float> tile(part.rows * part.columns);
    decode_tile(part, packed.data(), {0, part.rows}, {0, part.columns}, tile.data());
    return tile;
  }

 private:
  ScratchFolder folder_;
  StoredWeight weight_;
  std::vector<File> files_;
};

std::string packed_config(int bits, const std::string& more = "") {
  return fmt::format(R"({{"quant_method": "compressed-tensors", "version": "0.18.0",
      "config_groups": {{"a": {{"targets": ["Linear"],
                               "weights": {{"num_bits": {}, "group_size": 32{}}}}}}}}})",
                     bits, more);
}

TEST(StoredWeight, Fp8BlocksHaveTheSizeOfTheConfigThoughTheLastIsRagged) {
  const OneWeight weight(R"({"quant_method": "fp8", "weight_block_size": [128, 128]})",
                         {{"x.weight", "F8_E4M3", {192, 128}, repeated<uint8_t>({0x38}, 192 * 128)},
                          {"x.weight_scale_inv", "F32", {2, 1}, repeated<float>({1, 2})}});
  EXPECT_THAT(weight.values({100, 101}), Each(1.0F));
  EXPECT_THAT(weight.values({128, 129}), Each(2.0F));
}

TEST(StoredWeight, GptqV1StoresZeroPointsMinusOne) {
  for (const auto& [format, zeros] : {std::pair("gptq", 0x77777777U), {"gptq_v2", 0x88888888U}}) {
    for (const bool symmetric : {false, true}) {
      const OneWeight weight(
          fmt::format(R"({{"quant_method": "gptq", "checkpoint_format": "{}", "sym": {}}})", format,
                      symmetric),
          {{"x.qweight", "I32", {1, 8}, repeated<uint32_t>({0x99999999}, 8)},
           {"x.qzeros", "I32", {1, 1}, repeated<uint32_t>({zeros})},
           {"x.scales", "F32", {1, 8}, repeated<float>({0.5}, 8)}});
      EXPECT_THAT(weight.values({0, 8}), Each(0.5F));
    }
  }
}

TEST(StoredWeight, AwqInterleavesItsRows) {
  const OneWeight weight(R"({"quant_method": "awq"})",
                         {{"x.qweight", "I32", {1, 1}, repeated<uint32_t>({0x75316420})},
                          {"x.qzeros", "I32", {1, 1}, repeated<uint32_t>({0x11111111})},
                          {"x.scales", "F32", {1, 8}, repeated<float>({1}, 8)}});
  EXPECT_THAT(weight.values({0, 8}), ElementsAre(-1, 0, 1, 2, 3, 4, 5, 6));
}

TEST(StoredWeight, PackedFieldsAreOffsetAndAScaleMayBeNegative) {
  const OneWeight weight(packed_config(4),
                         {{"x.weight_packed", "I32", {1, 1}, repeated<uint32_t>({0xfcba9870})},
                          {"x.weight_shape", "I64", {2}, repeated<int64_t>({1, 8})},
                          {"x.weight_scale", "F32", {1, 1}, repeated<float>({-0.5})}});
  EXPECT_THAT(weight.values({0, 1}), ElementsAre(4, 0.5, 0, -0.5, -1, -1.5, -2, -3.5));
}

// Large weights are read in row blocks, which may start inside a packed word.
TEST(StoredWeight, AnyRunOfRowsEqualsThatPartOfTheWhole) {
  const auto noise = [](const char* name, int64_t rows, int64_t columns) {
    std::vector<uint32_t> words(rows * columns);
    for (uint32_t state = 1; uint32_t & word : words) word = state = state * 2891336453U + 12345;
    return RawTensor{name, "I32", {rows, columns}, repeated(words)};
  };
  std::vector<float> scales(80);
  std::iota(scales.begin(), scales.end(), 1.0F);
  const RawTensor transposed_scales{"x.scales", "F32", {2, 40}, repeated(scales)};
  const OneWeight weights[] = {
      {R"({"quant_method": "gptq", "bits": 3, "group_size": 32, "desc_act": true})",
       {noise("x.qweight", 6, 40),
        noise("x.qzeros", 2, 4),
        transposed_scales,
        {"x.g_idx", "I32", {64}, repeated<int32_t>({1, 0}, 32)}}},
      {R"({"quant_method": "gptq", "group_size": 32})",
       {noise("x.qweight", 8, 40), noise("x.qzeros", 2, 5), transposed_scales}},
      {R"({"quant_method": "awq", "group_size": 32})",
       {noise("x.qweight", 64, 5), noise("x.qzeros", 2, 5), transposed_scales}},
      {packed_config(3, R"(, "symmetric": false)"),
       {noise("x.weight_packed", 40, 6),
        noise("x.weight_zero_point", 4, 2),
        {"x.weight_shape", "I64", {2}, repeated<int64_t>({40, 64})},
        {"x.weight_scale", "F32", {40, 2}, repeated(scales)}}}};
  for (const OneWeight& weight : weights) {
    const std::vector<float> whole = weight.values({0, 40});
    for (int64_t first = 0; first < 40; ++first) {
      for (const int64_t count : {1, 2, 11}) {
        const int64_t end = std::min<int64_t>(first + count, 40);
        ASSERT_EQ(weight.values({first, end}),
                  std::vector(whole.data() + 64 * first, whole.data() + 64 * end));
      }
    }
  }
}

TEST(ModuleNames, WrappersAreStrippedAnywhere) {
  for (const char* name :
       {"_fsdp_wrapped_module.model.layers.0", "model._fsdp_wrapped_module.layers.0",
        "model.layers.0._fsdp_wrapped_module",
        "_orig_mod.model._fsdp_wrapped_module._fsdp_wrapped_module.layers._forward_module.0."
        "_checkpoint_wrapped_module._fsdp_wrapped_module"}) {
    EXPECT_EQ(without_wrappers(name), "model.layers.0");
  }
  for (const char* name : {"x.my_module.weight", "x.my_orig_mod.weight", "module.x", "a..b", ""}) {
    EXPECT_EQ(without_wrappers(name), name);
  }
}

TEST(ModuleNames, APatternIsAWholeNameAClassOrAnchoredAtTheStart) {
  const auto matches = [](const char* pattern) {
    const QuantizationConfig config{.default_format = {WeightFormat()},
                                    .ignored = {ModulePattern(pattern, "ignore")}};
    return !config.format_of("model.mlp.gate_proj", "Linear").weight;
  };
  for (const char* pattern : {"model.mlp.gate_proj", "Linear", "re:model", "re:.*gate",
                              R"(re:^module\.model\._orig_mod\.mlp.gate_proj\._orig_mod$)"}) {
    EXPECT_TRUE(matches(pattern)) << pattern;
  }
  for (const char* pattern : {"model.mlp.gate", "gate_proj", "re:mlp", "re:.*gate$", "Embedding"}) {
    EXPECT_FALSE(matches(pattern)) << pattern;
  }
}

}  // namespace
}  // namespace shardfit::test
