// The quantization passes: quantizing weights on load, and fake-quantizing activations.

#pragma once

#include <optional>

#include "model/graph/graph.h"
#include "quant/scheme.h"

namespace shardfit {

/// The schemes that quantize weights on load.
struct LoadSchemes {
  /// Takes the values of `--quantize`, `--quantize-head` and `--group-size`. Either scheme name may
  /// be empty.
  LoadSchemes(const std::string& for_blocks, const std::string& for_lm_head,
              std::optional<int64_t> group_size);

  std::optional<Scheme> blocks;
  std::optional<Scheme> lm_head;  ///< Also applies to the embedding.
};

/// Gives the weights their quantized layouts. Routers, position embeddings and weights that are
/// already quantized do not change.
void quantize_on_load(Graph& model, const LoadSchemes& schemes, const Reporter& reporter);

/// Inserts a `FakeQuant` node wherever an activation or the KV cache must be quantized. Both the
/// checkpoint's config and a load-time scheme can require that. A `MoeFfn` node quantizes its own
/// inputs instead.
void insert_fake_quant(Graph& model);

}  // namespace shardfit
