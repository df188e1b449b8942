#include "model/layers/rotary.h"

#include <algorithm>
#include <cmath>
#include <numbers>

#include "base/error.h"
#include "base/limits.h"

namespace shardfit {
namespace {

constexpr double kTwoPi = 2 * std::numbers::pi;

// This rounds to float at the same points as transformers, since distant positions magnify the last
// bit.
float frequency(double theta, size_t pair, size_t pairs) {
  const float exponent = static_cast<float>(pair) / static_cast<float>(pairs);
  return 1 / std::pow(static_cast<float>(theta), exponent);
}

JsonField first_given(const JsonField& preferred, const JsonField& other) {
  return preferred.given() ? preferred : other;
}

double nonzero_or(const JsonField& field, double fallback) {
  return field.number_or(0) != 0 ? field.positive_number() : fallback;
}

constexpr const char* kOriginalLength = "original_max_position_embeddings";

JsonField scaling_of(const JsonField& json) {
  const JsonField older = json["rope_scaling"];
  return older.given() && !older.members().empty() ? older : json["rope_parameters"];
}

int64_t rotated_width(const RotarySettings& settings, int64_t head_dim) {
  const double fraction = settings.fraction.number_or(settings.default_fraction);
  if (fraction == 1 || settings.kind == "proportional") return head_dim;
  if (!settings.may_be_partial) settings.fraction.reject("is supported only as 1");
  const auto width =
      static_cast<int64_t>(static_cast<double>(head_dim) * std::clamp(fraction, 0.0, 1.0));
  if (fraction > 1 || width < 2 || width % 2 != 0) {
    settings.fraction.reject(
        fmt::format("must leave an even number of the {} values of a head", head_dim));
  }
  return width;
}

}  // namespace

RotarySettings::RotarySettings(const JsonField& json, double default_theta, const char* theta_key)
    : RotarySettings(json, scaling_of(json), json[theta_key], default_theta) {
  const JsonField overridden = json["rope_parameters"]["rope_theta"];
  if (overridden.given() && !scaling["rope_theta"].given() && !json[theta_key].given()) {
    overridden.reject(
        "is ignored when 'rope_scaling' is set; move the scaling into 'rope_parameters'");
  }
}

RotarySettings::RotarySettings(const JsonField& json, JsonField given, const JsonField& older_theta,
                               double default_theta)
    : scaling(std::move(given)),
      type(first_given(scaling["rope_type"], scaling["type"])),
      kind(type.string_or("default")),
      theta(default_theta),
      fraction(first_given(scaling["partial_rotary_factor"], json["partial_rotary_factor"])) {
  for (const char* layer_type : {"full_attention", "sliding_attention"}) {
    if (scaling[layer_type].present()) scaling[layer_type].reject("is not supported here");
  }
  const JsonField base = first_given(scaling["rope_theta"], older_theta);
  if (base.given()) theta = base.positive_number();
  if (kind != "default") original_length = json[kOriginalLength].integer_or(0, 2, limits::kContext);
}

Rotary::Rotary(const RotarySettings& settings, int64_t head_dim, int64_t max_positions)
    : theta_(settings.theta), context_limit_(max_positions) {
  const size_t pairs = rotated_width(settings, head_dim) / 2;
  for (size_t pair = 0; pair < pairs; ++pair)
    frequencies_.push_back(frequency(theta_, pair, pairs));

  const std::string& kind = settings.kind;
  if (kind == "default") return;

  const JsonField& scaling = settings.scaling;
  const auto original =
      static_cast<double>(settings.original_length != 0 ? settings.original_length
                                                        : scaling[kOriginalLength].integer_or(
                                                              max_positions, 2, limits::kContext));
  const JsonField factor = scaling["factor"];
  const double scale_factor = nonzero_or(factor, static_cast<double>(max_positions) / original);
  double extended_length = 0;
  if (kind == "linear") {
    for (float& value : frequencies_) value /= static_cast<float>(factor.positive_number());
    extended_length = original * scale_factor;
  } else if (kind == "dynamic") {
    dynamic_factor_ = factor.positive_number();
    stable_length_ = max_positions;
    extended_length = static_cast<double>(max_positions) * scale_factor;
  } else if (kind == "llama3") {
    scale_as_llama3(scaling, original);
  } else if (kind == "yarn") {
    scale_as_yarn(scaling, original, scale_factor);
    extended_length = original * scale_factor;
  } else if (kind == "longrope") {
    scale_as_longrope(scaling, original, scale_factor);
  } else if (kind == "proportional") {
    scale_as_proportional(settings);
  } else {
    settings.type.reject(fmt::format(
        "is {}, which is not supported; the kinds are default, linear, dynamic, llama3, yarn, "
        "longrope and proportional",
        quote(kind)));
  }
  context_limit_ = std::max(
      max_positions,
      static_cast<int64_t>(std::min(extended_length, static_cast<double>(limits::kContext))));
}

// The pairs span the whole head. Pairs beyond the rotated fraction get a frequency of 0.
void Rotary::scale_as_proportional(const RotarySettings& settings) {
  const double fraction = settings.fraction.number_or(settings.default_fraction);
  if (fraction < 0 || fraction > 1) settings.fraction.reject("must be from 0 to 1");
  const auto factor = static_cast<float>(nonzero_or(settings.scaling["factor"], 1));
  const auto rotated_pairs =
      static_cast<size_t>(fraction * static_cast<double>(frequencies_.size()));
  for (size_t pair = 0; pair < frequencies_.size(); ++pair) {
    frequencies_[pair] = pair < rotated_pairs ? frequencies_[pair] / factor : 0;
  }
}

void Rotary::scale_as_llama3(const JsonField& scaling, double original) {
  const double factor = scaling["factor"].positive_number();
  const double low = scaling["low_freq_factor"].positive_number();
  const double high = scaling["high_freq_factor"].positive_number();
  if (high < low) scaling["high_freq_factor"].reject("must not be below 'low_freq_factor'");
  for (float& value : frequencies_) {
    const double turns = original * value / kTwoPi;
    const double kept = turns >= high ? 1 : turns <= low ? 0 : (turns - low) / (high - low);
    value = static_cast<float>(value * (kept + (1 - kept) / factor));
  }
}

void Rotary::scale_as_yarn(const JsonField& scaling, double original, double factor) {
  if (theta_ == 1) fail("{} is 'yarn', which needs a 'rope_theta' other than 1", scaling.where());
  const auto pairs = static_cast<double>(frequencies_.size());
  const auto pair_that_turns = [&](double turns) {
    return pairs * std::log(original / (turns * kTwoPi)) / std::log(theta_);
  };
  double first = pair_that_turns(nonzero_or(scaling["beta_fast"], 32));
  double last = pair_that_turns(nonzero_or(scaling["beta_slow"], 1));
  if (scaling["truncate"].boolean_or(true)) {
    first = std::floor(first);
    last = std::ceil(last);
  }
  first = std::max(first, 0.0);
  last = std::min(last, 2 * pairs - 1);
  const double width = last == first ? 0.001 : last - first;
  for (size_t pair = 0; pair < frequencies_.size(); ++pair) {
    const double slowed = std::clamp((static_cast<double>(pair) - first) / width, 0.0, 1.0);
    frequencies_[pair] = static_cast<float>(frequencies_[pair] * (1 - slowed + slowed / factor));
  }

  const auto gain = [&](double weight) {
    return 1 + 0.1 * weight * std::log(std::max(factor, 1.0));
  };
  const double above = scaling["mscale"].number_or(0);
  const double below = scaling["mscale_all_dim"].number_or(0);
  const double default_amplitude = above != 0 && below != 0 ? gain(above) / gain(below) : gain(1);
  amplitude_ = static_cast<float>(scaling["attention_factor"].number_or(default_amplitude));
}

void Rotary::scale_as_longrope(const JsonField& scaling, double original, double factor) {
  const auto divided_by = [&](const JsonField& list) {
    const std::vector<JsonField> divisors = list.items();
    std::vector<float> divided = frequencies_;
    if (divisors.size() != divided.size()) {
      list.reject(fmt::format("must have {} numbers, one for each pair of a head", divided.size()));
    }
    for (size_t pair = 0; pair < divided.size(); ++pair) {
      divided[pair] /= static_cast<float>(divisors[pair].positive_number());
    }
    return divided;
  };
  long_frequencies_ = divided_by(scaling["long_factor"]);
  frequencies_ = divided_by(scaling["short_factor"]);
  stable_length_ = static_cast<int64_t>(original);
  const double default_amplitude =
      std::sqrt(1 + std::log(std::max(factor, 1.0)) / std::log(original));
  amplitude_ = static_cast<float>(scaling["attention_factor"].number_or(default_amplitude));
}

void Rotary::angles(int64_t position, int64_t length, std::span<float> cosines_and_sines) const {
  const size_t pairs = frequencies_.size();
  const bool is_long = depends_on_length(length);
  double raised_theta = 0;
  if (is_long && long_frequencies_.empty()) {
    const double excess = static_cast<double>(length) / static_cast<double>(stable_length_) - 1;
    const auto count = static_cast<double>(pairs);
    raised_theta = theta_ * std::pow(1 + dynamic_factor_ * excess, count / (count - 1));
  }
  for (size_t pair = 0; pair < pairs; ++pair) {
    const float rate = !is_long           ? frequencies_[pair]
                       : raised_theta > 0 ? frequency(raised_theta, pair, pairs)
                                          : long_frequencies_[pair];
    const float angle = static_cast<float>(position) * rate;
    cosines_and_sines[pair] = amplitude_ * std::cos(angle);
    cosines_and_sines[pairs + pair] = amplitude_ * std::sin(angle);
  }
}

}  // namespace shardfit
