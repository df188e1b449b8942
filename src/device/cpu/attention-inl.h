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

/// Returns how many parts to split each tile's keys into. Splitting keeps all workers busy when
/// there are few tiles and the context is long.
int64_t context_parts(const op::Attention& attention, const WorkerContext& ctx, Range tokens,
                      int64_t tiles) {
  const int64_t workers = ctx.worker.count();
  const auto room = static_cast<int64_t>(ctx.call.regions.workspace.bytes / sizeof(float)) /
                    partial_floats(attention.layout.value_dim());
  if (tiles >= 4 * workers) return 1;
  int64_t longest = 0;
  for (int64_t row = tokens.begin; row < tokens.end; ++row) {
    const int64_t position = ctx.call.token(row).position;
    longest = std::max(longest, position + 1 - attention.first_visible(position));
  }
  const int64_t even = workers / std::gcd(workers, tiles);
  return std::max<int64_t>(1, std::min({even, room / tiles, 2 * longest / kSplitContext}));
}

void attend(const op::Attention& attention, const WorkerContext& ctx, Range tokens) {
  const HostCall& call = ctx.call;
  const int64_t value_dim = attention.layout.value_dim();
  const int64_t tiles = TileFinder(attention, call, tokens).count();
  const int64_t parts = context_parts(attention, ctx, tokens, tiles);
  TileFinder finder(attention, call, tokens);
  QueryTile tile;
  if (parts == 1) {
    HWY_ALIGN float partial[partial_floats(kMaxHeadDim)];
    while (finder.find(ctx.claim(), tile)) {
      const TileAttention work(attention, call, tile);
      work.attend(0, 1, Partial(partial, value_dim));
      work.finish(partial, 1);
    }
    return;
  }

  const auto partial = [&](int64_t task) {
    return host_address<float>(call.regions.workspace) + task * partial_floats(value_dim);
  };
  for (int64_t task = ctx.claim(); finder.find(task / parts, tile); task = ctx.claim()) {
    TileAttention(attention, call, tile)
        .attend(task % parts, parts, Partial(partial(task), value_dim));
  }
  ctx.worker.barrier();
  TileFinder merger(attention, call, tokens);
  for (int64_t index = ctx.worker.index(); merger.find(index, tile); index += ctx.worker.count()) {
    TileAttention(attention, call, tile).finish(partial(index * parts), parts);
  }
}
