// Rotary position embeddings (RoPE): their settings in `config.json`, scaling and angles.

#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "base/json.h"

namespace shardfit {

/// The settings of one rotary embedding. A model family may adjust them after they are read.
struct RotarySettings {
  /// Reads `rope_parameters`. Older configs have `rope_scaling` instead, and keep theta in the
  /// top-level field that `theta_key` names.
  RotarySettings(const JsonField& json, double default_theta, const char* theta_key = "rope_theta");
  /// Reads the RoPE parameters in `given`. If they lack `rope_theta`, `older_theta` is used.
  RotarySettings(const JsonField& json, JsonField given, const JsonField& older_theta,
                 double default_theta);

  JsonField scaling;
  JsonField type;
  std::string kind;
  double theta;
  JsonField fraction;  ///< The fraction of each head that is rotated.
  double default_fraction = 1;
  bool may_be_partial = false;
  /// The context length before scaling. If not 0, it overrides the length in `scaling`.
  int64_t original_length = 0;
};

/// Rotary position embeddings with their scaling: default, linear, dynamic, llama3, yarn, longrope
/// or proportional.
class Rotary {
 public:
  Rotary(const RotarySettings& settings, int64_t head_dim, int64_t max_positions);

  /// Returns the number of rotated elements in a head, which is also how many floats `angles`
  /// writes.
  int64_t width() const { return 2 * std::ssize(frequencies_); }
  /// Returns the longest sequence that the scaling is meant for.
  int64_t context_limit() const { return context_limit_; }
  /// Whether the frequencies for a sequence this long differ from those for a short sequence.
  bool depends_on_length(int64_t length) const { return length > stable_length_; }

  /// Writes the cosines and then the sines for one position. `length` is the length of the
  /// sequence.
  void angles(int64_t position, int64_t length, std::span<float> cosines_and_sines) const;

 private:
  void scale_as_proportional(const RotarySettings& settings);
  void scale_as_llama3(const JsonField& scaling, double original);
  void scale_as_yarn(const JsonField& scaling, double original, double factor);
  void scale_as_longrope(const JsonField& scaling, double original, double factor);

  double theta_ = 0;
  std::vector<float> frequencies_;
  float amplitude_ = 1;
  int64_t context_limit_ = 0;
  // Beyond this length, longrope uses its long factors and dynamic scaling raises theta.
  int64_t stable_length_ = INT64_MAX;
  std::vector<float> long_frequencies_;
  double dynamic_factor_ = 1;
};

}  // namespace shardfit
