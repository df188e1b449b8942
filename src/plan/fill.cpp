#include <algorithm>

#include "plan/packing.h"

namespace shardfit {
namespace {

std::optional<Assignment> fill_streaming(Packing packing, const std::vector<int>& order,
                                         const FillChoice& choice, int streamed_blocks) {
  const int head = packing.footprint().head();
  const int final_norm = head - 1;
  const bool tied = packing.footprint().tied;
  size_t cursor = 0;

  // What has a fixed home goes first, so that the rest flows around it.
  const bool embedded = choice.embedding.device >= 0
                            ? packing.place(Description::kEmbedding, choice.embedding)
                            : packing.place_next(Description::kEmbedding, false, order, cursor);
  if (!embedded) return std::nullopt;
  const Home head_home = tied ? packing.homes().front() : choice.head;
  if (head_home.device >= 0 && !packing.place(head, head_home)) return std::nullopt;

  const int first_streamed = final_norm - streamed_blocks;
  if (streamed_blocks > 0) {
    // Their caches move on to the other devices once the streamer is full.
    std::vector<int> streamers = order;
    std::rotate(streamers.begin(), streamers.begin() + *choice.streamer, streamers.end());
    size_t streamer = 0;
    for (int block = first_streamed; block < final_norm; ++block) {
      if (!packing.place_next(block, true, streamers, streamer)) return std::nullopt;
    }
  }
  for (int block = 1; block < first_streamed; ++block) {
    if (!packing.place_next(block, false, order, cursor)) return std::nullopt;
  }
  if (head_home.device < 0 && !packing.place_next(head, false, order, cursor)) return std::nullopt;
  // Beside either neighbour, the norm costs no extra copy.
  for (const int neighbour : {final_norm - 1, head}) {
    if (packing.place(final_norm, {packing.homes()[neighbour].device})) return packing.homes();
  }
  return std::nullopt;
}

}  // namespace

std::optional<Assignment> fill(const Packing& empty, const std::vector<int>& order,
                               const FillChoice& choice) {
  std::optional<Assignment> best = fill_streaming(empty, order, choice, 0);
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

}  // namespace shardfit
