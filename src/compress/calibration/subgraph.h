// Splits a transformer block into the subgraphs that sequential calibration runs one after another.
#pragma once

#include <functional>
#include <span>
#include <vector>

#include "model/graph/graph.h"

namespace shardfit {

/// A part of a block that ends just before the next layers to compress. It runs over all samples
/// before the next subgraph starts. Each layer is thus calibrated on the outputs of the compressed
/// layers before it, and no node runs twice.
struct Subgraph {
  std::vector<const Node*> nodes;
  std::vector<ActivationId> inputs;
  std::vector<ActivationId> outputs;  ///< Activations that later subgraphs or blocks read.
  std::vector<ActivationId> freed;    ///< Inputs that nothing later reads.
  /// The layers to compress after this subgraph runs: the linear nodes that share one input, or the
  /// MoE node. Empty for the last subgraph of a block.
  std::vector<const Node*> layers;
  /// The node that produces the input of `layers`, or null if other nodes also read that input.
  const Node* smoothing_source = nullptr;
};

/// Splits the block made of `units`. `block_outputs` are the activations that later blocks read. A
/// subgraph ends before each set of layers for which `splits_before` returns true.
std::vector<Subgraph> split_block(const Graph& model, Range units,
                                  std::span<const ActivationId> block_outputs,
                                  const std::function<bool(const Subgraph&)>& splits_before);

/// Returns the placement units of each block. The first range includes the embeddings.
std::vector<Range> block_unit_ranges(const Graph& model);
/// Returns the largest number of floats per token that any block passes to the next.
int64_t max_block_output_width(const Graph& model);

/// Returns the weight matrices of linear nodes or of an MoE node.
std::vector<ParameterId> weight_ids_of(std::span<const Node* const> layers);

}  // namespace shardfit
