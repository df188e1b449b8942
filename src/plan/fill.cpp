// The basic fill strategy, which fills the devices in order with consecutive blocks.

#include <algorithm>

#include "plan/packing.h"

namespace shardfit {
namespace {

std::optional<Packing> fill_streaming(Packing packing, const std::vector<int>& order,
                                      const FillChoice& choice, int streamed_units) {
  const int head = packing.footprint().head();
  const int final_norm = head - 1;
  const bool tied = packing.footprint().tied;
  size_t cursor = 0;

  // Units with a fixed placement go first, so that the blocks fill the remaining space.
  const bool embedded = choice.embedding.device >= 0
                            ? packing.place(Graph::kEmbedding, choice.embedding)
                            : packing.place_next(Graph::kEmbedding, false, order, cursor);
  if (!embedded) return std::nullopt;
  const Home head_home = tied ? packing.homes().front() : choice.head;
  if (head_home.device >= 0 && !packing.place(head, head_home)) return std::nullopt;

  const int first_block = choice.second_table.device >= 0 ? 2 : 1;
  if (first_block == 2 && !packing.place(1, choice.second_table)) return std::nullopt;

  const auto place_blocks = [&](int first, int end, bool streamed, const std::vector<int>& devices,
                                size_t& at) {
    for (int unit = first; unit < end; ++unit) {
      if (packing.footprint().is_experts(unit)) continue;
      if (!packing.place_next(unit, streamed, devices, at, unit + 1 < choice.experts_apart_from)) {
        return false;
      }
    }
    return true;
  };
  const int first_streamed = std::max(first_block, final_norm - streamed_units);
  if (streamed_units > 0) {
    // Once the first streaming device is full of KV caches, streamed blocks run on the others.
    std::vector<int> streamers = order;
    std::rotate(streamers.begin(), streamers.begin() + *choice.streamer, streamers.end());
    size_t streamer = 0;
    if (!place_blocks(first_streamed, final_norm, true, streamers, streamer)) return std::nullopt;
  }
  if (!place_blocks(first_block, first_streamed, false, order, cursor)) return std::nullopt;
  if (head_home.device < 0 && !packing.place_next(head, false, order, cursor)) return std::nullopt;
  // The final norm costs no extra copy on the device of the last block or of the LM head.
  const int last_block = packing.footprint().block_before(final_norm);
  for (const int neighbour : {last_block, head}) {
    if (packing.place(final_norm, {packing.homes()[neighbour].device})) return packing;
  }
  return std::nullopt;
}

}  // namespace

std::optional<Packing> fill(const Packing& empty, const std::vector<int>& order,
                            const FillChoice& choice) {
  std::optional<Packing> best = fill_streaming(empty, order, choice, 0);
  if (best || !choice.streamer) return best;

  int too_few = 0;
  int enough = empty.footprint().head() - 2;
  best = fill_streaming(empty, order, choice, enough);
  while (best && enough - too_few > 1) {
    const int middle = (too_few + enough) / 2;
    if (auto found = fill_streaming(empty, order, choice, middle)) {
      best = std::move(found);
      enough = middle;
    } else {
      too_few = middle;
    }
  }
  return best;
}

Packing with_last_blocks_on(Packing packing, const std::vector<int>& order) {
  const Footprint& footprint = packing.footprint();
  int end = footprint.head() - 1;
  for (size_t turn = order.size(); turn-- > 0;) {
    while (end > 1) {
      const int block = footprint.block_before(end);
      if (!packing.place_block(block, {order[turn]})) break;
      end = block;
    }
  }
  packing.pin_blocks_from(end);
  return packing;
}

}  // namespace shardfit
