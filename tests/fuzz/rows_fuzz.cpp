// Fuzzes the JSON Lines reader and the conversion of its rows to training samples.

#include <cstdlib>

#include "base/strings.h"
#include "byte_model.h"

using namespace shardfit;

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  static test::ByteModel model;
  const auto path = model.folder.write("rows", {reinterpret_cast<const char*>(data), size});
  try {
    const auto rows = text::open_json_lines(path);
    while (const auto row = rows->next()) {
      model.prompt_encoder.encode(*row);
      for (const text::Sample& sample :
           model.prompt_encoder.samples(*row, text::RowUse::train, 256)) {
        if (!sample.loss_mask.empty() && sample.loss_mask.size() != sample.ids.size()) std::abort();
      }
    }
  } catch (const InputError& error) {
    const std::string_view message = error.what();
    if (!is_utf8(message) || !message.starts_with(path.string() + " line ")) std::abort();
  }
  return 0;
}
