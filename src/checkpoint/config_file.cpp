#include "checkpoint/config_file.h"

#include "base/error.h"
#include "base/limits.h"
#include "base/python_json.h"
#include "base/strings.h"

namespace shardfit {

Json read_config(hub::Source& source, const std::string& name) {
  const std::string model = printable(name);
  const std::optional<fs::path> path = source.fetch("config.json", limits::kConfigBytes);
  if (!path) fail("{} has no config.json: {}", model, source.missing_file_hint());
  Json config = read_python_json(*path, limits::kConfigBytes);
  if (config.get_if<Json::Object>() == nullptr) fail("{}/config.json must hold an object", model);
  return config;
}

}  // namespace shardfit
