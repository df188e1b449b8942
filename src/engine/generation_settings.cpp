#include "engine/generation_settings.h"

#include <algorithm>
#include <cmath>

#include "base/error.h"
#include "base/strings.h"

namespace shardfit {
namespace {

std::vector<JsonField> one_or_many(const JsonField& field) {
  if (!field.given()) return {};
  return field.is<Json::Array>() ? field.items() : std::vector{field};
}

std::vector<TokenId> read_token_ids(const JsonField& field) {
  std::vector<TokenId> ids;
  for (const JsonField& id : one_or_many(field))
    ids.push_back(static_cast<TokenId>(id.integer(-1, INT32_MAX)));
  return ids;
}

// Returns the keys of transformers' GenerationConfig that would change the output but are not
// applied. A numeric key is ignored if it has its neutral value.
std::vector<std::string> unapplied_keys(const JsonField& generation_config,
                                        const JsonField& config) {
  std::vector<std::string> keys;
  const auto add_unless = [&](double neutral, std::initializer_list<const char*> numeric_keys) {
    for (const char* key : numeric_keys) {
      if (generation_config[key].number_or(neutral) != neutral) keys.emplace_back(key);
    }
  };
  add_unless(1, {"num_beams", "num_beam_groups", "num_return_sequences", "typical_p",
                 "guidance_scale", "encoder_repetition_penalty"});
  add_unless(
      0, {"no_repeat_ngram_size", "encoder_no_repeat_ngram_size", "min_length", "min_new_tokens",
          "eta_cutoff", "epsilon_cutoff", "penalty_alpha", "diversity_penalty"});
  for (const char* key :
       {"begin_suppress_tokens", "bad_words_ids", "force_words_ids", "constraints", "sequence_bias",
        "logit_bias", "forced_bos_token_id", "forced_eos_token_id", "forced_decoder_ids", "top_h",
        "exponential_decay_length_penalty", "dola_layers", "token_healing", "watermarking_config",
        "max_time", "stop_token_ids"}) {
    const JsonField field = generation_config[key];
    if (field.given() && field.json() != false && field.json() != Json::Array())
      keys.emplace_back(key);
  }
  // Old configs have transformers' former default of 20. Others repeat the model's context.
  constexpr double kFormerDefault = 20;
  const double max_length = generation_config["max_length"].number_or(kFormerDefault);
  if (max_length != kFormerDefault && !generation_config["max_new_tokens"].given() &&
      max_length < config["max_position_embeddings"].number_or(HUGE_VAL)) {
    keys.emplace_back("max_length");
  }
  return keys;
}

float read_penalty(const JsonField& field) {
  constexpr double kLargest = 1e6;
  if (!(std::abs(field.number_or(0)) <= kLargest)) field.reject("must be from -1e6 to 1e6");
  return static_cast<float>(field.number_or(0));
}

void require(bool holds, const char* flag, double value, const char* rule) {
  if (holds && std::isfinite(value)) return;
  fail("{} (from the flag or generation_config.json) is {}, but must be {}", flag, value, rule);
}

}  // namespace

std::vector<TokenId> read_declared_eos(const JsonField& generation_config,
                                       const JsonField& config) {
  const JsonField own = generation_config["eos_token_id"];
  return read_token_ids(own.given() ? own : config["eos_token_id"]);
}

GenerationSettings read_generation_defaults(const JsonField& generation_config,
                                            const JsonField& config, const Reporter& reporter) {
  const JsonField& given = generation_config;
  for (const std::string& key : unapplied_keys(given, config))
    reporter.warn(fmt::format("generation_config.json sets {}, which is not applied", key));
  const bool samples = given["do_sample"].boolean_or(false);
  // A model that samples was tuned with transformers' default top_k of 50.
  const int64_t default_top_k = samples ? 50 : 0;
  GenerationSettings defaults{
      .sampling = {.repetition_penalty = given["repetition_penalty"].number_or(1),
                   .temperature = samples ? given["temperature"].number_or(1) : 0,
                   .top_k = std::max<int64_t>(
                       given["top_k"].integer_or(default_top_k, -1, INT64_MAX), 0),
                   .top_p = given["top_p"].number_or(1),
                   .min_p = given["min_p"].number_or(0)},
      .eos = read_declared_eos(given, config),
      .max_new_tokens = given["max_new_tokens"].integer_or(0, 0, INT64_MAX),
      .presence_penalty = read_penalty(given["presence_penalty"]),
      .frequency_penalty = read_penalty(given["frequency_penalty"]),
      .suppressed = read_token_ids(given["suppress_tokens"])};
  for (const JsonField& stop : one_or_many(given["stop_strings"]))
    defaults.stop.push_back(stop.string());
  return defaults;
}

GenerationSettings resolve(const GenerationOptions& options, GenerationSettings defaults,
                           int64_t default_max_tokens) {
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

  settings.max_new_tokens = options.max_new_tokens.value_or(
      settings.max_new_tokens > 0 ? settings.max_new_tokens : default_max_tokens);
  if (settings.max_new_tokens < 0) {
    fail("--max-new-tokens is {}, but must be 0 or more", settings.max_new_tokens);
  }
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
