// Divides attention among workers by query tile and, for long contexts, by key range (split-KV).

#include "device/cpu/attention_tile-inl.h"

/// Enumerates the query tiles of a token range without storing them. Tiles must be requested in
/// increasing order.
class TileFinder {
 public:
  TileFinder(const op::Attention& attention, const HostCall& call, Range tokens)
      : call_(call),
        kv_heads_(attention.layout.heads),
        group_(attention.queries.width / attention.keys.width),
        end_(tokens.end),
        run_{tokens.begin, tokens.begin} {}

  /// Sets `tile` to the tile with this index. Returns false past the last tile.
  bool find(int64_t index, QueryTile& tile) {
    while (index >= tiles_end_) {
      if (run_.end == end_) return false;
      next_run();
    }
    const int64_t within = index - (tiles_end_ - kv_heads_ * tiles_per_head_);
    const int64_t first = within % tiles_per_head_ * kQueryTile;
    tile = {within / tiles_per_head_,
            run_.begin,
            {first, std::min(first + kQueryTile, run_.size() * group_)}};
    return true;
  }

  int64_t count() && {
    while (run_.end < end_) next_run();
    return tiles_end_;
  }

 private:
  // A run is a maximal range of consecutive tokens from one sequence.
  void next_run() {
    run_ = {run_.end, run_.end + 1};
    while (run_.end < end_ && call_.same_sequence(run_.end, run_.begin)) ++run_.end;
    tiles_per_head_ = ceil_div(run_.size() * group_, kQueryTile);
    tiles_end_ += kv_heads_ * tiles_per_head_;
  }

  const HostCall& call_;
  int64_t kv_heads_;
  int64_t group_;
  int64_t end_;
  Range run_;
  int64_t tiles_per_head_ = 0;
  int64_t tiles_end_ = 0;
};

/// How the spans of each tile are divided among workers. The workspace holds the results of only
/// some spans at once, so a long context takes several rounds.
struct ContextSplit {
  /// Splitting keeps all workers busy when there are few tiles and the context is long.
  ContextSplit(const op::Attention& attention, const WorkerContext& ctx, Range tokens,
               int64_t tiles) {
    const int64_t workers = ctx.worker.count();
    if (tiles >= 4 * workers || tiles % workers == 0) return;
    TileFinder finder(attention, ctx.call, tokens);
    QueryTile tile;
    for (int64_t index = 0; finder.find(index, tile); ++index) {
      most_spans = std::max(most_spans, TileAttention(attention, ctx, tile).spans().size());
    }
    const auto room = static_cast<int64_t>(ctx.call.regions.workspace.bytes / sizeof(float)) /
                      partial_floats(attention.layout.value_dim());
    // Each tile also has one partial result into which the others are merged.
    const int64_t slots = room / tiles - 1;
    parts = std::max<int64_t>(1, std::min({workers / std::gcd(workers, tiles), slots, most_spans}));
    spans_per_round = slots / parts * parts;
  }

  int64_t parts = 1;
  int64_t most_spans = 0;
  int64_t spans_per_round = 0;
};

void attend_in_parts(const op::Attention& attention, const WorkerContext& ctx, Range tokens,
                     const ContextSplit& split) {
  const int64_t value_dim = attention.layout.value_dim();
  const auto partial = [&](int64_t tile, int64_t slot) {
    return host_address<float>(ctx.call.regions.workspace) +
           (tile * (split.spans_per_round + 1) + slot) * partial_floats(value_dim);
  };
  for (int64_t done = 0; done < split.most_spans; done += split.spans_per_round) {
    // Calls `body(tile's index, task within the tile, tile, the tile's spans in this round)`.
    const auto share_tasks = [&](int64_t per_tile, const auto& body) HWY_ATTR {
      TileFinder finder(attention, ctx.call, tokens);
      QueryTile tile;
      for (int64_t task = ctx.worker.index(); finder.find(task / per_tile, tile);
           task += ctx.worker.count()) {
        const TileAttention work(attention, ctx, tile);
        const Range round = Range{0, split.spans_per_round}.shifted(work.spans().begin + done);
        body(task / per_tile, task % per_tile, work, round.intersect(work.spans()));
      }
    };
    if (done > 0) ctx.worker.barrier();
    share_tasks(split.parts,
                [&](int64_t tile, int64_t part, const TileAttention& work, Range spans) HWY_ATTR {
                  const Range mine = even_part(spans.size(), 1, part, split.parts);
                  work.attend(mine.shifted(spans.begin), partial(tile, 1 + mine.begin),
                              TileAttention::Output::separate);
                });
    ctx.worker.barrier();
    share_tasks(kQueryTile,
                [&](int64_t tile, int64_t row, const TileAttention& work, Range spans) HWY_ATTR {
                  if (row >= work.rows() || spans.empty()) return;
                  const Partial all(partial(tile, 0), value_dim);
                  if (done == 0) all.clear(row, value_dim);
                  for (int64_t span = 0; span < spans.size(); ++span) {
                    all.merge(Partial(partial(tile, 1 + span), value_dim), row, value_dim);
                  }
                  if (spans.end == work.spans().end) work.finish(all, row);
                });
  }
}

void attend(const op::Attention& attention, const WorkerContext& ctx, Range tokens) {
  const ContextSplit split(attention, ctx, tokens, TileFinder(attention, ctx.call, tokens).count());
  if (split.parts > 1) return attend_in_parts(attention, ctx, tokens, split);
  TileFinder finder(attention, ctx.call, tokens);
  QueryTile tile;
  HWY_ALIGN float all[partial_floats(kMaxHeadDim)];
  while (finder.find(ctx.claim(), tile)) {
    const TileAttention work(attention, ctx, tile);
    work.attend(work.spans(), all, TileAttention::Output::merged);
    for (int64_t row = 0; row < work.rows(); ++row) {
      work.finish(Partial(all, attention.layout.value_dim()), row);
    }
  }
}
