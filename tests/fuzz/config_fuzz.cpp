// Reads the input as config.json and as generation_config.json.

#include "engine/generation_settings.h"
#include "model/families/model_config.h"
#include "quant/cpu_workspace.h"
#include "shardfit/error.h"

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  using namespace shardfit;
  try {
    const Json json = Json::parse({reinterpret_cast<const char*>(data), size}, "config");
    const JsonField config(json, "config");
    resolve({}, read_generation_defaults(config, config, {}));
    is_runnable(config);
    const ModelConfig spec = read_model_config(config);
    std::vector<float> angles(shardfit::cpu::kMaxHeadDim);
    for (const Rotary& rotary : spec.rotaries) {
      rotary.angles(spec.context_limit - 1, spec.context_limit, angles);
    }
  } catch (const InputError&) {
    return 0;
  }
  return 0;
}
