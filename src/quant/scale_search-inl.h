// Chooses the scale of a group and quantizes its weights. quantize.cpp includes this file once for
// each instruction set.

/// The weights that share a scale. Each column is one SIMD vector, with a row in each lane.
struct Group {
  float* values;
  int64_t columns;
  /// The factor on each weight's squared error in the search. It has the layout of `values`.
  float* importance;

  Vector weighted(int64_t column, Vector value) const {
    return value * hn::LoadU(Floats(), importance + column * kLanes);
  }
  Vector operator[](int64_t column) const { return hn::LoadU(Floats(), values + column * kLanes); }
};

struct Bounds {
  Vector lowest;   ///< At most 0.
  Vector highest;  ///< At least 0.
  Vector squares;  ///< NaN if a weight is not finite.

  Vector largest() const { return hn::Max(hn::Abs(lowest), hn::Abs(highest)); }
};

inline Bounds bounds_of(const Group& group) {
  Bounds bounds{splat(0), splat(0), splat(0)};
  Vector zero_if_finite = splat(0);
  for (int64_t column = 0; column < group.columns; ++column) {
    const Vector weight = group[column];
    bounds.lowest = hn::Min(bounds.lowest, weight);
    bounds.highest = hn::Max(bounds.highest, weight);
    bounds.squares = bounds.squares + weight * weight;
    zero_if_finite = zero_if_finite + weight * splat(0);
  }
  bounds.squares = bounds.squares + zero_if_finite;
  return bounds;
}

/// Fills a group's importance from `column_importance`, or from its weights if that is null.
///
/// Plain squared error favors clipping a group's largest weights. In a trained model those weights
/// carry the outlier activations that attention depends on. Clipping shrinks them all, so their
/// errors add up through the layers, whereas rounding errors cancel. Each weight's error is
/// therefore multiplied by 1 + (weight / (3 * RMS))^8. The bulk of a group is then rounded as well
/// as possible, and an outlier stays nearly exact. The formula was chosen by KL divergence on real
/// models.
inline void set_importance(const Group& group, const Bounds& bounds,
                           const float* column_importance) {
  const auto fill = [&](const auto& importance_of) {
    for (int64_t column = 0; column < group.columns; ++column) {
      hn::StoreU(importance_of(column), Floats(), group.importance + column * kLanes);
    }
  };
  if (column_importance != nullptr)
    return fill([&](int64_t column) { return splat(column_importance[column]); });
  const Vector rms = hn::Sqrt(bounds.squares / splat(static_cast<float>(group.columns)));
  const Vector per_outlier = splat(1) / hn::Max(splat(3) * rms, splat(0x1p-60F));
  fill([&](int64_t column) {
    const Vector ratio = group[column] * per_outlier;
    const Vector square = ratio * ratio;
    const Vector fourth = square * square;
    return splat(1) + fourth * fourth;
  });
}

/// A group's scale and zero point. The scale is exactly representable in its storage type.
struct QuantParams {
  Vector scale;
  Vector zero = splat(0);
  Vector multiplier = splat(0);  ///< 1 / scale, if `Scheme::uses_reciprocal` is set.
};

/// Keeps the parameters with the least error in each lane. Ties go to the first candidate.
class BestParams {
 public:
  BestParams() : params_{splat(0)}, error_(splat(0)) {}

  void consider(const QuantParams& params, Vector error) {
    const auto better = hn::Or(error < error_, params_.scale == splat(0));
    params_.scale = hn::IfThenElse(better, params.scale, params_.scale);
    params_.zero = hn::IfThenElse(better, params.zero, params_.zero);
    error_ = hn::IfThenElse(better, error, error_);
  }
  const QuantParams& params() const { return params_; }

 private:
  QuantParams params_;
  Vector error_;
};

class GroupQuantizer {
 public:
  GroupQuantizer(Encoding encoding, const Scaling& scaling, bool uses_reciprocal,
                 float global_scale)
      : encoding_(encoding),
        scaling_(scaling),
        uses_reciprocal_(uses_reciprocal),
        global_scale_(global_scale),
        half_range_(static_cast<float>(1 << (bits_of(encoding) - 1))) {}

  QuantParams choose_params(const Group& group, const Bounds& bounds,
                            const float* column_importance) const {
    if (encoding_ == Encoding::e4m3) return fp8_params(bounds.largest());
    set_importance(group, bounds, column_importance);
    if (encoding_ == Encoding::e2m1) return fp4_params(group, bounds.largest());
    return integer_params(group, bounds, clip_margin_count(column_importance != nullptr));
  }

  /// FP8 scales are not searched. The arithmetic matches compressed-tensors and transformers step
  /// by step.
  QuantParams fp8_params(Vector largest) const {
    if (uses_reciprocal_) {
      const Vector factor = splat(1) / largest * splat(448);
      const Vector finite = hn::IfThenElse(hn::IsFinite(factor), factor, splat(1));
      return {splat(1) / finite, splat(0), finite};
    }
    if (scaling_.type == ScaleType::e8m0) {
      const Vector nudged = floats_of_bits(bits_of_floats(largest) + splat_int(1 << 21));
      const Vector power = hn::Min(power_of_two_below(nudged), splat(0x1p127F));
      return {hn::Max(power * splat(0x1p-8F), splat(0x1p-127F))};
    }
    const float epsilon = scaling_.type == ScaleType::f32   ? 0x1p-23F
                          : scaling_.type == ScaleType::f16 ? 0x1p-10F
                                                            : 0x1p-7F;
    const Vector scale = round_to(scaling_.type, largest / splat(448));
    return {hn::IfThenElse(scale == splat(0), splat(epsilon), scale)};
  }

  /// Overwrites each weight with the bits of its code, and returns the squared error.
  Vector replace_by_codes(const Group& group, const QuantParams& params) const {
    const Vector step = params.scale / splat(global_scale_);
    Vector error = splat(0);
    const auto replace = [&](int64_t column, IntVector code, Vector residual) {
      error = error + residual * residual;
      hn::StoreU(floats_of_bits(code), Floats(), group.values + column * kLanes);
    };
    const auto replace_floats = [&](auto format, int32_t sign_bit, const auto& scaled) {
      for (int64_t column = 0; column < group.columns; ++column) {
        const Vector steps = scaled(group[column]);
        const Vector level = format.round(hn::Abs(steps));
        const IntVector sign = hn::BroadcastSignBit(bits_of_floats(steps)) & splat_int(sign_bit);
        replace(column, format.bits(level) | sign, hn::Abs(group[column]) - level * step);
      }
    };
    if (encoding_ == Encoding::e2m1) {
      replace_floats(E2m1(), 0x8, [&](Vector weight) { return weight / step; });
    } else if (uses_reciprocal_) {
      replace_floats(E4m3(), 0x80, [&](Vector weight) { return weight * params.multiplier; });
    } else if (encoding_ == Encoding::e4m3) {
      // compressed-tensors divides in the weights' own type, and so rounds twice. It also adds a
      // zero point of 0, which turns -0 into 0.
      replace_floats(E4m3(), 0x80, [&](Vector weight) {
        return hn::CopySignToAbs(round_to(scaling_.type, hn::Abs(weight) / step), weight) +
               splat(0);
      });
    } else {
      const auto level_of = integer_levels(params);
      const Vector offset = params.zero + splat(encoding_ == Encoding::int8 ? 0 : half_range_);
      for (int64_t column = 0; column < group.columns; ++column) {
        const Vector level = level_of(group[column] / step);
        replace(column, hn::ConvertTo(Ints(), level + offset) & splat_int(0xff),
                group[column] - level * step);
      }
    }
    return error;
  }

 private:
  /// Rounds weight / scale to the nearest level. A level is a code minus the zero point.
  struct IntegerLevels {
    Vector lowest;
    Vector highest;

    Vector operator()(Vector steps) const { return hn::Round(hn::Clamp(steps, lowest, highest)); }
  };

  IntegerLevels integer_levels(const QuantParams& params) const {
    return {splat(-half_range_) - params.zero, splat(half_range_ - 1) - params.zero};
  }

  /// Rounds a scale to its storage type. The result is never 0 and has a finite reciprocal.
  Vector storable(Vector scale) const {
    const float smallest = scaling_.type == ScaleType::f16    ? 0x1p-24F
                           : scaling_.type == ScaleType::e4m3 ? 0x1p-9F
                                                              : 0x1p-126F;
    return round_to(scaling_.type, hn::Max(scale, splat(smallest)));
  }

  /// Returns the weighted squared error. `residual_of` takes a weight divided by `step`.
  template <typename Residual>
  static HWY_INLINE Vector error_of(const Group& group, Vector step, const Residual& residual_of) {
    const Vector per_step = splat(1) / step;
    const auto squared = [&](int64_t column) {
      const Vector residual = residual_of(group[column] * per_step);
      return group.weighted(column, residual * residual);
    };
    Vector sum = group.columns % 2 == 1 ? squared(group.columns - 1) : splat(0);
    for (int64_t column = 1; column < group.columns; column += 2) {
      sum = sum + (squared(column - 1) + squared(column));
    }
    return sum * step * step;
  }

  QuantParams fp4_params(const Group& group, Vector largest) const {
    BestParams best;
    const auto consider = [&](Vector scale) {
      best.consider({scale}, error_of(group, scale / splat(global_scale_), [](Vector steps) {
                      return hn::Abs(steps) - E2m1::round(hn::Abs(steps));
                    }));
    };
    if (scaling_.type == ScaleType::e8m0) {
      // Try the smallest power of two that clips nothing, and its half. No other can do better.
      const Vector half = storable(power_of_two_below(largest / splat(6)));
      consider(half);
      consider(half + half);
    } else {
      for (const float top : {6.0F, 6.5F, 5.5F, 5.0F, 4.4F, 4.0F}) {
        consider(storable(largest * splat(global_scale_) / splat(top)));
      }
    }
    return best.params();
  }

  /// Returns how many of `kClipMargins` to try. Wider codes gain less from clipping. Without
  /// calibration, the errors of outliers count more, so the largest margins seldom win.
  size_t clip_margin_count(bool is_calibrated) const {
    if (half_range_ == 128) return is_calibrated ? 3 : 2;
    return half_range_ == 8 && !is_calibrated ? 7 : 9;
  }

  QuantParams integer_params(const Group& group, const Bounds& bounds, size_t margin_count) const {
    // A margin is how many quantization steps the weights extend past each end of the code range.
    // The first margin is the usual min-max choice.
    constexpr std::array kClipMargins = {0.0F, -0.5F, 0.5F, -0.25F, 0.25F, 0.8F, 1.2F, 1.7F, 2.4F};
    const Vector highest = bounds.highest * splat(0.5F);
    const Vector lowest = bounds.lowest * splat(0.5F);
    const Vector radius = scaling_.zero_points ? highest - lowest : bounds.largest();
    BestParams best;
    const auto consider = [&](const QuantParams& params) {
      const auto level_of = integer_levels(params);
      best.consider(params, error_of(group, params.scale,
                                     [&](Vector steps) { return steps - level_of(steps); }));
    };
    for (const float clip_margin : std::span(kClipMargins).first(margin_count)) {
      QuantParams params{storable(radius / splat(half_range_ - 0.5F + clip_margin))};
      if (scaling_.zero_points) {
        params.zero = integer_levels(params)(splat(-0.5F) - (highest + lowest) / params.scale);
      }
      consider(params);
    }
    if (half_range_ < 128) consider(refitted(group, best.params()));
    return best.params();
  }

  /// Returns the least-squares scale for the codes that `params` gives.
  QuantParams refitted(const Group& group, const QuantParams& params) const {
    const auto level_of = integer_levels(params);
    const Vector per_step = splat(1) / params.scale;
    Vector products = splat(0);
    Vector squares = splat(0);
    for (int64_t column = 0; column < group.columns; ++column) {
      const Vector steps = group[column] * per_step;
      const Vector level = level_of(steps);
      products = products + group.weighted(column, steps * level);
      squares = squares + group.weighted(column, level * level);
    }
    return {storable(products / hn::Max(squares, splat(0x1p-100F)) * params.scale), params.zero};
  }

  Encoding encoding_;
  const Scaling& scaling_;
  bool uses_reciprocal_;
  float global_scale_;
  float half_range_;
};
