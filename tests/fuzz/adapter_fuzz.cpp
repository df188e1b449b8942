// Fuzzes the parser of a LoRA adapter's adapter_config.json.

#include "checkpoint/formats/adapter_files.h"
#include "shardfit/error.h"

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  try {
    const shardfit::AdapterConfig config(
        shardfit::Json::parse({reinterpret_cast<const char*>(data), size}, "the config"),
        "the config");
    const std::string module = "model.layers.1.self_attn.q_proj";
    config.targets_module(module);
    config.scale(module);
  } catch (const shardfit::InputError&) {
    return 0;
  }
  return 0;
}
