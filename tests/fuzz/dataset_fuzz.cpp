// Fuzzes the dataset readers. The input is read as JSON, as CSV and as a file with no extension.

#include <cstdlib>

#include "base/strings.h"
#include "byte_model.h"
#include "text/dataset.h"

using namespace shardfit;

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  constexpr size_t kLength = 16;
  static test::ByteModel model;
  for (const char* name : {"data.json", "data.csv", "data"}) {
    const auto path = model.folder.write(name, {reinterpret_cast<const char*>(data), size});
    try {
      const auto samples = text::open_dataset(path, model.prompt_encoder, kLength, {});
      while (const auto sample = samples->next()) {
        if (sample->ids.size() > kLength) std::abort();
      }
    } catch (const InputError& error) {
      const std::string_view message = error.what();
      if (!is_utf8(message) || !message.starts_with(path.string())) std::abort();
    }
  }
  return 0;
}
