#pragma once

#include <random>
#include <vector>

#include "encoding/matrix.h"

namespace shardfit {

/// Evenly spread between -`spread` and `spread`.
std::vector<float> random_floats(int64_t count, float spread, std::minstd_rand& random);

/// A packed weight of values up to about `spread`, with every finite code and scales of both signs.
/// The gaps between its planes hold NaN.
std::vector<std::byte> random_weight(const Matrix& matrix, float spread, std::minstd_rand& random);

}  // namespace shardfit
