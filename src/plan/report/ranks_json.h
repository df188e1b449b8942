// Writes and reads the tensor-parallel and pipeline-parallel parts of a plan's JSON.
#pragma once

#include "base/json.h"
#include "shardfit/plan.h"

namespace shardfit {

Json tensor_parallel_json(const Plan& plan);
Json pipeline_parallel_json(const Plan& plan);
/// Adds the rank's fields to the JSON entry of its device.
void add_rank_json(const RankPlan& rank, Json& device);

void read_ranks(const JsonField& root, Plan& plan);

}  // namespace shardfit
