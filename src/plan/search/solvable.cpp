#include "plan/search/solvable.h"

#include "plan/parallel/parallel_search.h"

namespace shardfit {

bool is_solvable(const PlacementProblem& problem) {
  return problem.parallel != nullptr ? has_parallel_placement(problem) : has_placement(problem);
}

std::optional<int64_t> longest_context(PlacementProblem problem, int64_t least) {
  int64_t too_long = problem.config.context + 1;
  const auto fits = [&](int64_t context) {
    problem.config.context = context;
    return is_solvable(problem);
  };
  if (least >= too_long || !fits(least)) return std::nullopt;
  while (too_long - least > 1) {
    const int64_t middle = (least + too_long) / 2;
    (fits(middle) ? least : too_long) = middle;
  }
  return least;
}

}  // namespace shardfit
