#include "engine/generation_settings.h"

#include <cmath>

#include "base/error.h"
#include "base/strings.h"

namespace shardfit {
namespace {

std::vector<TokenId> read_eos(const JsonField& field) {
  std::vector<TokenId> ids;
  if (!field.given()) return ids;
  for (const JsonField& id : field.is<Json::Array>() ? field.items() : std::vector{field}) {
    ids.push_back(static_cast<TokenId>(id.integer(-1, INT32_MAX)));
  }
  return ids;
}

void warn_of_unapplied(const JsonField& generation_config, const Reporter& reporter) {
  const auto warn = [&](const char* key) {
    reporter.warn(fmt::format("generation_config.json sets {}, which is not applied", key));
  };
  const std::pair<const char*, double> neutral[] = {
      {"num_beams", 1},      {"typical_p", 1},  {"no_repeat_ngram_size", 0}, {"min_length", 0},
      {"min_new_tokens", 0}, {"eta_cutoff", 0}, {"epsilon_cutoff", 0},       {"penalty_alpha", 0}};
  for (const auto& [key, value] : neutral) {
    if (generation_config[key].number_or(value) != value) warn(key);
  }
  for (const char* key : {"suppress_tokens", "begin_suppress_tokens", "bad_words_ids",
                          "sequence_bias", "forced_bos_token_id", "forced_eos_token_id"}) {
    if (generation_config[key].given()) warn(key);
  }
}

void require(bool holds, const char* flag, double value, const char* rule) {
  if (holds && std::isfinite(value)) return;
  fail("{} (from the flag or generation_config.json) is {}, but must be {}", flag, value, rule);
}

}  // namespace

GenerationSettings read_generation_defaults(const JsonField& generation_config,
                                            const JsonField& config, const Reporter& reporter) {
  const JsonField& given = generation_config;
  warn_of_unapplied(given, reporter);
  const bool samples = given["do_sample"].boolean_or(false);
  // A model that samples was tuned with transformers' own default.
  const int64_t usual_top_k = samples ? 50 : 0;
  GenerationSettings defaults{
      .sampling = {.repetition_penalty = given["repetition_penalty"].number_or(1),
                   .temperature = samples ? given["temperature"].number_or(1) : 0,
                   .top_k =
                       std::max<int64_t>(given["top_k"].integer_or(usual_top_k, -1, INT64_MAX), 0),
                   .top_p = given["top_p"].number_or(1),
                   .min_p = given["min_p"].number_or(0)},
      .eos = read_eos((given["eos_token_id"].given() ? given : config)["eos_token_id"])};
  if (const JsonField stops = given["stop_strings"]; stops.given()) {
    for (const JsonField& stop : stops.is<Json::Array>() ? stops.items() : std::vector{stops}) {
      defaults.stop.push_back(stop.string());
    }
  }
  return defaults;
}

GenerationSettings resolve(const GenerationOptions& options, GenerationSettings defaults) {
  GenerationSettings settings = std::move(defaults);
  Sampling& s = settings.sampling;
  s = {options.repetition_penalty.value_or(s.repetition_penalty),
       options.temperature.value_or(s.temperature), options.top_k.value_or(s.top_k),
       options.top_p.value_or(s.top_p), options.min_p.value_or(s.min_p)};
  require(s.repetition_penalty > 0, "--repetition-penalty", s.repetition_penalty, "above 0");
  require(s.temperature >= 0, "--temperature", s.temperature, "0 or more");
  require(s.top_k >= 0, "--top-k", static_cast<double>(s.top_k), "0 or more");
  require(s.top_p >= 0 && s.top_p <= 1, "--top-p", s.top_p, "from 0 to 1");
  require(s.min_p >= 0 && s.min_p <= 1, "--min-p", s.min_p, "from 0 to 1");

  if (options.max_new_tokens < 0) {
    fail("--max-new-tokens is {}, but must be 0 or more", options.max_new_tokens);
  }
  settings.max_new_tokens = options.max_new_tokens;
  settings.seed = options.seed;
  if (options.ignore_eos) settings.eos.clear();
  if (!options.stop.empty()) settings.stop = options.stop;
  for (const std::string& stop : settings.stop) {
    if (stop.empty() || !is_utf8(stop))
      fail("--stop {} must be UTF-8 text, and not empty", quote(stop));
  }
  return settings;
}

}  // namespace shardfit
