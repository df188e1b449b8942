// Reads the input as a saved plan, a table of hardware speeds or a device map, by its keys.

#include "plan/execution_plan.h"
#include "plan/hardware.h"
#include "plan/search/device_map.h"
#include "support/tiny_model.h"

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  using namespace shardfit;
  static const auto kModel =
      std::make_shared<const Graph>(test::TinyModel({.layers = 2, .zeros = true}).fused());
  const std::string_view text(reinterpret_cast<const char*>(data), size);
  try {
    const Json json = Json::parse(text, "input");
    if (json.find("format_version") != nullptr) {
      recount_plan(Plan::from_json(text), kModel, 0).report.exported_device_map();
    } else if (json.find("devices") != nullptr) {
      Hardware(JsonField(json, "input")).speed({}, 1);
    } else {
      read_device_map(JsonField(json, "input"), *kModel, {});
    }
  } catch (const InputError&) {
    return 0;
  }
  return 0;
}
