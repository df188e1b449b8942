// Random floats and random packed weights for op tests.
#pragma once

#include <random>
#include <vector>

#include "quant/matrix.h"

namespace shardfit {

/// Returns values that are uniform between -`spread` and `spread`.
std::vector<float> random_floats(int64_t count, float spread, std::minstd_rand& random);

/// Returns a packed weight with magnitudes up to about `spread`. It draws from all finite codes and
/// has scales of both signs. The padding between its planes holds NaN.
std::vector<std::byte> random_weight(const Matrix& matrix, float spread, std::minstd_rand& random);

}  // namespace shardfit
