// Binary search for the point at which a test starts to pass.
#pragma once

namespace shardfit {

/// Returns the value that passes the test and is closest to `fails`. `fails` may be above or below
/// `passes`. The test is not called on either of them.
template <typename Integer, typename Test>
Integer bisect(Integer fails, Integer passes, const Test& test) {
  while (fails + 1 < passes || passes + 1 < fails) {
    const Integer middle = (fails + passes) / 2;
    (test(middle) ? passes : fails) = middle;
  }
  return passes;
}

}  // namespace shardfit
