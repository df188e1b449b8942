#pragma once

#include <optional>

#include "encoding/scheme.h"
#include "model/description.h"

namespace shardfit {

/// What is quantized while it is loaded.
struct LoadSchemes {
  /// From the flags `--quantize`, `--quantize-head` and `--group-size`. A name may be empty.
  LoadSchemes(const std::string& for_blocks, const std::string& for_head,
              std::optional<int64_t> group_size);

  std::optional<Scheme> blocks;
  std::optional<Scheme> head;  ///< And the embedding.
};

/// Gives the weights their quantized shapes. Routers, position tables and the weights that are
/// stored quantized stay as they are.
void quantize_on_load(Description& model, const LoadSchemes& schemes, const Reporter& reporter);

/// Adds a step wherever the checkpoint's config, or a scheme, rounds activations or the cache.
/// Experts round within their own step.
void add_rounding(Description& model);

}  // namespace shardfit
