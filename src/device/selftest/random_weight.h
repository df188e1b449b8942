// Random floats and random packed weights for op tests.
#pragma once

#include <random>
#include <vector>

#include "quant/matrix.h"

namespace shardfit {

/// Returns values that are uniform between -`spread` and `spread`.
std::vector<float> random_floats(int64_t count, float spread, std::minstd_rand& random);

/// Returns a packed weight with magnitudes up to about `spread`. Any finite code may occur, and the
/// scales have both signs. The padding between the weight's arrays (planes) holds NaN.
std::vector<std::byte> random_weight(const Matrix& matrix, float spread, std::minstd_rand& random);

}  // namespace shardfit
