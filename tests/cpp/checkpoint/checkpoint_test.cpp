// Tests the parsing of safetensors headers and shard indexes, including damaged ones.
#include "checkpoint/checkpoint.h"

#include <random>

#include "checkpoint/safetensors/stream_writer.h"
#include "support/scratch.h"

namespace shardfit {
namespace {

using test::error_of;
using test::ScratchFolder;
using testing::HasSubstr;

std::string with_prefix(const std::string& json) {
  const uint64_t length = json.size();
  return std::string(reinterpret_cast<const char*>(&length), sizeof(length)) + json;
}

std::string entry(const std::string& name, const std::string& shape, const std::string& offsets,
                  const std::string& dtype = "F32") {
  return "\"" + name + R"(":{"dtype":")" + dtype + R"(","shape":)" + shape +
         ",\"data_offsets\":" + offsets + "}";
}

std::string file_of(const std::string& entries, size_t data_bytes) {
  return with_prefix("{" + entries + "}") + std::string(data_bytes, '\0');
}

Checkpoint open(const ScratchFolder& folder) {
  return Checkpoint(hub::open_source(folder.path(), "", {}));
}

TEST(Safetensors, NamesWhatIsWrong) {
  const std::string a = entry("a", "[2]", "[0,8]");
  const std::pair<std::string, std::string> cases[] = {
      {"", "is truncated"},
      {"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"},
      {std::string(8, '\x7f') + "{}", "limit of 100 MB"},
      {with_prefix("{      }").substr(0, 12), "ends inside its header"},
      {with_prefix("[1]"), "not a valid JSON object"},
      {with_prefix("{\"a\":" + std::string(128, '[') + "1" + std::string(128, ']') + "}"),
       "limit of 128 levels"},
      {file_of("\"a\":3", 0), "'a' needs a dtype"},
      {file_of(entry("a", "[-2]", "[0,8]"), 8), "'a' needs a dtype"},
      {file_of(entry("a", "[2]", "[8,0]"), 8), "ascending"},
      {file_of(entry("a", "[2]", "[0,8]", "Q4"), 8), "unknown dtype 'Q4'"},
      {file_of(entry("a", "[3]", "[0,8]"), 8), "contradict"},
      {file_of(entry("a", "[4294967296,4294967296]", "[0,0]"), 0), "contradict"},
      {file_of(a, 7), "is truncated"},
      {file_of(a, 9), "1 bytes after its last tensor"},
      {file_of(a + "," + entry("b", "[2]", "[4,12]"), 12), "'b' overlaps"},
      {file_of(a + "," + entry("b", "[2]", "[12,20]"), 20), "'b' leaves a gap"},
      {file_of(a + "," + entry("a", "[2]", "[8,16]"), 16), "'a' is stored twice"},
  };
  for (const auto& [bytes, message] : cases) {
    const ScratchFolder folder;
    folder.write("model.safetensors", bytes);
    EXPECT_THAT(error_of([&] { open(folder); }),
                AllOf(HasSubstr(message), HasSubstr("model.safetensors")));
  }
}

TEST(Safetensors, RandomFilesReadBackAndDamagedOnesStayInBounds) {
  std::mt19937 random(1);
  const ScratchFolder folder;
  const fs::path path = folder.path() / "model.safetensors";
  for (int round = 0; round < 30; ++round) {
    std::vector<SafetensorsWriter::Tensor> tensors(1 + random() % 5);
    size_t total = 0;
    for (auto& tensor : tensors) {
      tensor = {"t\"é" + std::to_string(random()), static_cast<Encoding>(random() % 3)};
      size_t bytes = tensor.encoding == Encoding::f32 ? 4 : 2;
      for (size_t rank = random() % 4; rank > 0; --rank)
        bytes *= tensor.shape.emplace_back(random() % 5);
      total += bytes;
    }
    SafetensorsWriter writer(path, tensors);
    writer.write(std::vector<std::byte>(total));
    writer.commit();
    const Checkpoint checkpoint = open(folder);
    ASSERT_EQ(checkpoint.tensors().size(), tensors.size());
    for (const auto& tensor : tensors) {
      EXPECT_EQ(checkpoint.find(tensor.name)->shape, tensor.shape);
      EXPECT_EQ(encoding_of_dtype(checkpoint.find(tensor.name)->dtype), tensor.encoding);
    }

    const std::string original = read_file(path, 1 << 20);
    for (int damage = 0; damage < 50; ++damage) {
      std::string bytes = original;
      bytes[random() % (original.size() - total)] = "0123456789,[]\" "[random() % 15];
      try {
        const uint64_t end = safetensors_header_end(bytes, bytes.size(), "x");
        for (const TensorInfo& tensor :
             parse_safetensors_header(bytes.substr(0, end), bytes.size(), "x")) {
          EXPECT_LE(tensor.offset + tensor.bytes, bytes.size());
        }
      } catch (const InputError& error) {
        EXPECT_THAT(error.what(), HasSubstr("x"));
      }
    }
  }
}

TEST(Safetensors, AnUnfinishedFileNeverAppears) {
  const ScratchFolder folder;
  {
    SafetensorsWriter writer(folder.path() / "out", {{"a", Encoding::f32, {2}}});
    EXPECT_THAT(error_of<Error>([&] { writer.commit(); }), HasSubstr("8 were declared"));
  }
  EXPECT_TRUE(fs::is_empty(folder.path()));
}

TEST(ShardIndex, NamesWhatIsWrong) {
  const std::pair<std::string, std::string> cases[] = {
      {R"({"weight_map":{"a":"one.safetensors","b":"gone.safetensors"}})",
       "'gone.safetensors', which is missing"},
      {R"({"weight_map":{"a":"one.safetensors","b":"one.safetensors"}})",
       "'b' in 'one.safetensors', which lacks"},
      {R"({"weight_map":{"a":"../one.safetensors"}})", "../one.safetensors"},
      {R"({"weight_map":{"a":"/one.safetensors"}})", "/one.safetensors"},
      {R"({"weight_map":{"a":1}})", "must name a file"},
      {R"({"weight_map":{}})", "needs a 'weight_map'"},
      {R"({"weight_map":)", "not a valid JSON object"},
  };
  for (const auto& [index, message] : cases) {
    const ScratchFolder folder;
    folder.write("one.safetensors", file_of(entry("a", "[2]", "[0,8]"), 8));
    folder.write("model.safetensors.index.json", index);
    EXPECT_THAT(error_of([&] { open(folder); }), HasSubstr(message));
  }
}

TEST(ShardIndex, DecidesWhichFilesCount) {
  const ScratchFolder folder;
  folder.write("one.safetensors", file_of(entry("a", "[2]", "[0,8]"), 8));
  folder.write("consolidated.safetensors", "not even safetensors");
  folder.write("model.safetensors.index.json",
               "\xEF\xBB\xBF{\"weight_map\":\r\n{\"a\":\"one.safetensors\"}}");
  EXPECT_EQ(open(folder).fetch().size(), 1);
}

TEST(Checkpoint, NoticesAFileReplacedAfterItsHeaderWasRead) {
  const ScratchFolder folder;
  folder.write("model.safetensors", file_of(entry("a", "[2]", "[0,8]"), 8));
  const Checkpoint checkpoint = open(folder);
  folder.write("model.safetensors", file_of(entry("b", "[2]", "[0,8]"), 8));
  EXPECT_THAT(error_of<IoError>([&] { checkpoint.fetch(); }), HasSubstr("has changed"));
}

}  // namespace
}  // namespace shardfit
