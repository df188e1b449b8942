// Plans a model again without the devices that a fault has ruled out.
#pragma once

#include <set>

#include "health/model_loader.h"

namespace shardfit {

/// If copies between a GPU and the host are corrupted, the GPU is ruled out. If copies between two
/// GPUs or two host devices are corrupted, the higher-numbered device is ruled out. A lost GPU
/// rules out all GPUs.
std::set<DeviceName> ruled_out_by(const Fault& fault, const Plan& plan);

/// Returns a plan for the remaining devices, with the same budgets, context and precision. Tensor
/// parallelism is kept if it fits. If there is no such plan, throws a CheckError with the reason.
ExecutionPlan plan_without(const std::set<DeviceName>& ruled_out, const Plan& plan,
                           ModelLoader& loader);

/// Returns the names of the devices that store or run any part of the model.
std::vector<std::string> devices_in_use(const Plan& plan);

}  // namespace shardfit
