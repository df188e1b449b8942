// MoE routing and expert FFNs on the CPU, built on the kernels of any instruction set. They use
// `WorkerContext::staged` as their `MoeScratch`.
#pragma once

#include "device/cpu/kernels.h"

namespace shardfit::cpu {

void route_rows(const Kernels& kernels, const op::Route& route, Range rows);

/// Sorts the tokens by expert. One worker calls this before `run_moe_ffn`.
void group_by_expert(const Kernels& kernels, const op::MoeFfn& moe, const WorkerContext& ctx);

/// All workers must call this together.
void run_moe_ffn(const Kernels& kernels, const op::MoeFfn& moe, const WorkerContext& ctx);

}  // namespace shardfit::cpu
