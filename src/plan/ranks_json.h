#pragma once

#include "base/json.h"
#include "shardfit/plan.h"

namespace shardfit {

// The parts of a plan's JSON that are about ranks.

Json tensor_parallel_json(const Plan& plan);
Json pipeline_parallel_json(const Plan& plan);
/// To the entry of the rank's device.
void add_rank_json(const RankPlan& rank, Json& device);

void read_ranks(const JsonField& root, Plan& plan);

}  // namespace shardfit
