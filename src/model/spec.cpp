#include "model/spec.h"

#include <map>

#include "base/error.h"
#include "base/strings.h"
#include "model/family.h"

namespace shardfit {

Spec read_spec(const JsonField& config) {
  static const std::map<std::string, Spec (*)(const JsonField&)> kFamilies = {
      {"llama", family::llama},
      {"mistral", family::mistral},
      {"qwen2", family::qwen2},
      {"qwen3", family::qwen3},
  };
  const JsonField type = config["model_type"];
  const auto found = kFamilies.find(type.string());
  if (found == kFamilies.end()) {
    std::vector<std::string> names;
    names.reserve(kFamilies.size());
    for (const auto& entry : kFamilies) names.push_back(entry.first);
    type.reject(fmt::format("is {}, which is not a supported family ({})", quote(type.string()),
                            join(names, ", ")));
  }
  if (const JsonField quantization = config["quantization_config"]; quantization.given()) {
    quantization.reject(fmt::format("asks for {}, but only bf16, f16 and f32 weights are supported",
                                    quote(quantization["quant_method"].string_or("quantization"))));
  }
  Spec spec = found->second(config);
  spec.family = found->first;
  return spec;
}

}  // namespace shardfit
