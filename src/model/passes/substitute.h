// Substitute weights: 4-bit copies of a model's own weights, which draft tokens for that model.
#pragma once

#include "model/graph/graph.h"

namespace shardfit {

/// Returns the layout of a parameter's substitute. It is the parameter's own layout for vectors,
/// routers and adapters, and for weights that the checkpoint stores quantized.
Matrix substitute_matrix(const Parameter& parameter);
/// Makes the parameter load as its substitute.
void use_substitute(Parameter& parameter);

/// Returns the graph from which substitutes are loaded. It has the same parameter ids.
Graph with_substitutes(Graph model);

}  // namespace shardfit
