#include "compress/output/report_json.h"

namespace shardfit {
namespace {

int64_t count_in(const JsonField& field) {
  return field.integer(0, INT64_MAX);
}

std::vector<std::string> strings_in(const JsonField& list) {
  std::vector<std::string> strings;
  for (const JsonField& item : list.items()) strings.push_back(item.string());
  return strings;
}

}  // namespace

Json::Object report_fields(const CompressReport& report) {
  Json::Array modules;
  for (const CompressedModule& module : report.modules) {
    modules.emplace_back(Json::Object{{"name", module.name},
                                      {"encoding", module.encoding},
                                      {"parameters", module.parameters},
                                      {"bytes", module.bytes},
                                      {"error", static_cast<double>(module.error)}});
  }
  Json::Array kept;
  for (const KeptModule& module : report.kept) {
    kept.emplace_back(Json::Object{{"name", module.name}, {"reason", module.reason}});
  }
  Json::Array ignored;
  for (const IgnoreMatches& matches : report.ignored) {
    ignored.emplace_back(
        Json::Object{{"pattern", matches.pattern}, {"modules", Json::array_of(matches.modules)}});
  }
  Json::Object fields = {
      {"bytes", report.bytes},         {"source_bytes", report.source_bytes},
      {"modules", std::move(modules)}, {"kept", std::move(kept)},
      {"ignored", std::move(ignored)}, {"warnings", Json::array_of(report.warnings)}};
  if (!report.calibration) return fields;
  Json::Array fallbacks;
  for (const Fallback& fallback : report.calibration->fallbacks) {
    fallbacks.emplace_back(Json::Object{{"name", fallback.name}, {"reason", fallback.reason}});
  }
  fields.insert(fields.end(), {{"calibration_samples", report.calibration->samples},
                               {"calibration_tokens", report.calibration->tokens},
                               {"fallbacks", std::move(fallbacks)},
                               {"kl_divergence", report.calibration->kl_divergence},
                               {"held_out_tokens", report.calibration->held_out_tokens}});
  return fields;
}

CompressReport report_from(const Json& fields) {
  const JsonField root(fields, "the saved report");
  CompressReport report{.source_bytes = static_cast<uint64_t>(count_in(root["source_bytes"])),
                        .bytes = static_cast<uint64_t>(count_in(root["bytes"])),
                        .warnings = strings_in(root["warnings"])};
  for (const JsonField& module : root["modules"].items()) {
    report.modules.push_back({module["name"].string(), module["encoding"].string(),
                              count_in(module["parameters"]),
                              static_cast<uint64_t>(count_in(module["bytes"])),
                              static_cast<float>(module["error"].number_or(0))});
  }
  for (const JsonField& module : root["kept"].items())
    report.kept.push_back({module["name"].string(), module["reason"].string()});
  for (const JsonField& matches : root["ignored"].items())
    report.ignored.push_back({matches["pattern"].string(), strings_in(matches["modules"])});
  if (!root["fallbacks"].given()) return report;
  Calibration& calibration = report.calibration.emplace();
  calibration.samples = count_in(root["calibration_samples"]);
  calibration.tokens = count_in(root["calibration_tokens"]);
  calibration.kl_divergence = root["kl_divergence"].number_or(0);
  calibration.held_out_tokens = count_in(root["held_out_tokens"]);
  for (const JsonField& fallback : root["fallbacks"].items())
    calibration.fallbacks.push_back({fallback["name"].string(), fallback["reason"].string()});
  return report;
}

}  // namespace shardfit
