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
  Spec spec = found->second(config);
  spec.family = found->first;
  spec.quantization = read_quantization_config(config);
  return spec;
}

}  // namespace shardfit
