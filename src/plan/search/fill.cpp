// The basic fill strategy, which fills the devices in order with consecutive blocks.

#include <algorithm>

#include "plan/search/bisect.h"
#include "plan/search/packing.h"

namespace shardfit {
namespace {

std::optional<Packing> fill_streaming(Packing packing, const std::vector<int>& order,
                                      const FillOptions& options, int streamed_units) {
  const int lm_head = packing.profile().lm_head();
  const int final_norm = lm_head - 1;
  const bool tied = packing.profile().tied;
  size_t cursor = 0;

  // Units with a fixed placement go first, so that the blocks fill the remaining space.
  const bool embedded = options.embedding.device >= 0
                            ? packing.place(Graph::kEmbedding, options.embedding)
                            : packing.place_next(Graph::kEmbedding, false, order, cursor);
  if (!embedded) return std::nullopt;
  const UnitPlacement lm_head_placement = tied ? packing.assignment().front() : options.lm_head;
  if (lm_head_placement.device >= 0 && !packing.place(lm_head, lm_head_placement))
    return std::nullopt;

  const int first_block = options.per_layer_embedding.device >= 0 ? 2 : 1;
  if (first_block == 2 && !packing.place(1, options.per_layer_embedding)) return std::nullopt;

  const auto place_blocks = [&](int first, int end, bool streamed, const std::vector<int>& devices,
                                size_t& at) {
    for (int unit = first; unit < end; ++unit) {
      if (packing.profile().is_experts(unit)) continue;
      if (!packing.place_next(unit, streamed, devices, at,
                              unit + 1 < options.separate_experts_from)) {
        return false;
      }
    }
    return true;
  };
  const int first_streamed = std::max(first_block, final_norm - streamed_units);
  if (streamed_units > 0) {
    // Once the first streaming device is full of KV caches, streamed blocks run on the others.
    std::vector<int> stream_devices = order;
    std::rotate(stream_devices.begin(), stream_devices.begin() + *options.stream_device,
                stream_devices.end());
    size_t stream_device = 0;
    if (!place_blocks(first_streamed, final_norm, true, stream_devices, stream_device))
      return std::nullopt;
  }
  if (!place_blocks(first_block, first_streamed, false, order, cursor)) return std::nullopt;
  if (lm_head_placement.device < 0 && !packing.place_next(lm_head, false, order, cursor))
    return std::nullopt;
  // The final norm costs no extra copy on the device of the last block or of the LM head.
  const int last_block = packing.profile().block_before(final_norm);
  for (const int neighbour : {last_block, lm_head}) {
    if (packing.place(final_norm, {packing.assignment()[neighbour].device})) return packing;
  }
  return std::nullopt;
}

}  // namespace

std::optional<Packing> fill(const Packing& empty, const std::vector<int>& order,
                            const FillOptions& options) {
  std::optional<Packing> best = fill_streaming(empty, order, options, 0);
  if (best || !options.stream_device) return best;

  const auto fits = [&](int streamed_units) {
    std::optional<Packing> found = fill_streaming(empty, order, options, streamed_units);
    if (!found) return false;
    best = std::move(found);
    return true;
  };
  if (const int all = empty.profile().lm_head() - 2; fits(all)) bisect(0, all, fits);
  return best;
}

Packing with_last_blocks_on(Packing packing, const std::vector<int>& order) {
  const MemoryProfile& profile = packing.profile();
  int end = profile.lm_head() - 1;
  for (size_t position = order.size(); position-- > 0;) {
    while (end > 1) {
      const int block = profile.block_before(end);
      if (!packing.place_block(block, {order[position]})) break;
      end = block;
    }
  }
  packing.pin_blocks_from(end);
  return packing;
}

}  // namespace shardfit
