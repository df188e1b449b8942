#pragma once

#include "device/cpu/kernels.h"

// Mixtures of experts, on top of the kernels of any instruction set. They take `Team::staged` as
// their `ExpertScratch`.

namespace shardfit::cpu {

void route_rows(const Kernels& kernels, const op::Route& route, Range rows);

/// Sorts the tokens by expert. One worker does this, before `run_experts`.
void group_by_expert(const Kernels& kernels, const op::Experts& experts, const Team& team);

/// All workers call this together.
void run_experts(const Kernels& kernels, const op::Experts& experts, const Team& team);

}  // namespace shardfit::cpu
