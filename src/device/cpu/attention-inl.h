// Paged attention with an online softmax. Included by kernels.cpp once for each instruction set.
//
// The query heads that share a KV head, and neighbouring tokens of one sequence, form one small
// matrix, so keys and values are read once for up to six queries.

constexpr int kPageVectors = kPageTokens / kLanes;
/// The keys whose scores are held at once.
constexpr int64_t kSpan = 16 * kPageTokens;

struct QueryTile {
  int64_t kv_head = 0;
  int64_t first_token = 0;
  Range queries;  ///< Counted from that token: token * group + head within the group.
};

/// A tile's attention over some of its keys, before the division. See `partial_floats`.
struct Partial {
  Partial(float* memory, int64_t head_dim)
      : sums(memory), peaks(memory + kQueryTile * head_dim), totals(peaks + kQueryTile) {}

  float* sums;
  float* peaks;
  float* totals;
};

class TileAttention {
 public:
  TileAttention(const op::Attention& attention, const HostCall& call, const QueryTile& tile)
      : attention_(attention),
        call_(call),
        tile_(tile),
        head_dim_(attention.layout.head_dim),
        value_dim_(attention.layout.value_dim()),
        group_(attention.queries.width / attention.keys.width) {}

  /// Attends to one of `parts` shares of the keys that the tile can see.
  HWY_NOINLINE void attend(int64_t part, int64_t parts, const Partial& partial) const {
    const int64_t first = attention_.first_visible(position(0)) / kPageTokens * kPageTokens;
    const int64_t end = position(tile_.queries.size() - 1) + 1;
    const Range share = even_part(end - first, kPageTokens, part, parts);
    const Range keys{first + share.begin, first + share.end};
    with_constant<kQueryTile>(tile_.queries.size(), [&](auto rows) HWY_ATTR {
      switch (attention_.layout.encoding) {
        case KvEncoding::f32:
          return attend_to<rows(), float>(keys, partial);
        case KvEncoding::bf16:
          return attend_to<rows(), Bf16>(keys, partial);
        case KvEncoding::int8:
          return attend_to<rows(), int8_t>(keys, partial);
      }
    });
  }

  /// Merges `parts` partial results that lie one after another, and writes the output.
  void finish(float* partials, int64_t parts) const {
    const auto part = [&](int64_t index) {
      return Partial(partials + index * partial_floats(value_dim_), value_dim_);
    };
    for (int64_t row = 0; row < tile_.queries.size(); ++row) {
      float peak = sink(row);
      for (int64_t p = 0; p < parts; ++p) peak = std::max(peak, part(p).peaks[row]);
      float total = attention_.sinks ? std::exp(sink(row) - peak) : 0;
      for (int64_t p = 0; p < parts; ++p)
        total += part(p).totals[row] * std::exp(part(p).peaks[row] - peak);

      float* out = host_row(attention_.out, token(row)) + head(row) * value_dim_;
      std::fill_n(out, value_dim_, 0.0F);
      for (int64_t p = 0; p < parts; ++p) {
        const float weight = std::exp(part(p).peaks[row] - peak) / total;
        const float* sums = part(p).sums + row * value_dim_;
        for_each_vector(value_dim_, [&](auto d, int64_t i) HWY_ATTR {
          hn::StoreU(hn::MulAdd(hn::LoadU(d, sums + i), hn::Set(d, weight), hn::LoadU(d, out + i)),
                     d, out + i);
        });
      }
    }
  }

 private:
  using Scores = float[kQueryTile][kSpan];

  int64_t token(int64_t row) const {
    return tile_.first_token + (tile_.queries.begin + row) / group_;
  }
  int64_t position(int64_t row) const { return call_.token(token(row)).position; }
  int64_t head(int64_t row) const {
    return tile_.kv_head * group_ + (tile_.queries.begin + row) % group_;
  }
  float sink(int64_t row) const {
    return attention_.sinks ? host_value(*attention_.sinks, head(row))
                            : -std::numeric_limits<float>::infinity();
  }

  template <int Rows, typename Stored>
  HWY_NOINLINE void attend_to(Range keys, const Partial& partial) const {
    HWY_ALIGN float queries[kQueryTile * kLargestKey];
    HWY_ALIGN Scores scores;
    const std::byte* pages[kSpan / kPageTokens];
    const int64_t head_dim = head_dim_;
    begin(queries, partial);

    for (int64_t start = keys.begin; start < keys.end; start += kSpan) {
      const Range span{start, std::min(start + kSpan, keys.end)};
      for (int64_t key = 0; key < span.size(); key += kPageTokens) {
        const std::byte* page = pages[key / kPageTokens] = call_.cached_head(
            attention_, call_.token(tile_.first_token), start + key, tile_.kv_head);
        const auto* stored = reinterpret_cast<const Stored*>(page);
        RegisterTile<Rows, kPageVectors> tile;
        tile.clear();
#pragma GCC unroll 2
        for (int64_t i = 0; i < head_dim; ++i)
          tile.add_outer(queries + i, head_dim, stored + i * kPageTokens);
        tile.store(&scores[0][key], kSpan);
      }
      weigh(span, pages, scores, partial);

      if (attention_.layout.latent > 0) {
        add_latents<Rows, Stored>(span.size(), pages, scores, partial);
        continue;
      }
      int64_t column = 0;
      for (; column + kPageTokens <= head_dim; column += kPageTokens) {
        add_values<Stored, RegisterTile<Rows, kPageVectors>>(column, span.size(), pages, scores,
                                                             partial);
      }
      for (; column < head_dim; ++column) {
        add_values<Stored, RegisterTile<Rows, 1, OneFloat>>(column, span.size(), pages, scores,
                                                            partial);
      }
    }
  }

  HWY_NOINLINE void begin(float* queries, const Partial& partial) const {
    for (int64_t row = 0; row < tile_.queries.size(); ++row) {
      const float* query = host_row(attention_.queries, token(row)) + head(row) * head_dim_;
      for_each_vector(head_dim_, [&](auto d, int64_t i) HWY_ATTR {
        const auto scaled = hn::Mul(hn::LoadU(d, query + i), hn::Set(d, attention_.scale));
        hn::StoreU(scaled, d, queries + row * head_dim_ + i);
      });
      std::fill_n(partial.sums + row * value_dim_, value_dim_, 0.0F);
      // Finite, so that a span with no visible key has weights of zero and not NaN.
      partial.peaks[row] = std::numeric_limits<float>::lowest();
      partial.totals[row] = 0;
    }
  }

  /// Multiplies a row by the scales that lie at `offset` in the pages, if they have any.
  void rescale(float* row, int64_t keys, const std::byte* const* pages, uint64_t offset) const {
    if (attention_.layout.encoding != KvEncoding::int8) return;
    const Floats d;
    for (int64_t key = 0; key < keys; key += kLanes) {
      const auto* scales = reinterpret_cast<const float*>(pages[key / kPageTokens] + offset);
      const Vector scale = hn::LoadU(d, scales + key % kPageTokens);
      hn::Store(hn::Mul(hn::Load(d, row + key), scale), d, row + key);
    }
  }

  /// Turns a span's scores into weights, and fades what earlier spans have added.
  HWY_NOINLINE void weigh(Range span, const std::byte* const* pages, Scores& scores,
                          const Partial& partial) const {
    constexpr float kHidden = -std::numeric_limits<float>::infinity();
    const Floats d;
    const int64_t keys = round_up(span.size(), kPageTokens);
    for (int64_t row = 0; row < tile_.queries.size(); ++row) {
      float* weights = scores[row];
      rescale(weights, keys, pages, attention_.layout.scales_offset());
      for (int64_t key = 0; attention_.soft_cap != 0 && key < keys; key += kLanes) {
        hn::Store(soft_capped(d, hn::Load(d, weights + key), attention_.soft_cap), d,
                  weights + key);
      }
      // Overwritten and not offset: the end of a page may hold anything, NaN included.
      const auto slot = [&](int64_t key) {
        return weights + std::clamp<int64_t>(key - span.begin, 0, keys);
      };
      std::fill(weights, slot(attention_.first_visible(position(row))), kHidden);
      std::fill(slot(position(row) + 1), weights + keys, kHidden);

      Vector largest = hn::Set(d, partial.peaks[row]);
      for (int64_t key = 0; key < keys; key += kLanes)
        largest = hn::Max(largest, hn::Load(d, weights + key));
      largest = hn::MaxOfLanes(d, largest);
      Vector total = hn::Zero(d);
      for (int64_t key = 0; key < keys; key += kLanes) {
        const Vector weight = exponential(d, hn::Sub(hn::Load(d, weights + key), largest));
        hn::Store(weight, d, weights + key);
        total = hn::Add(total, weight);
      }
      rescale(weights, keys, pages, attention_.layout.value_scales_offset());

      const float fade =
          hn::GetLane(exponential(d, hn::Sub(hn::Set(d, partial.peaks[row]), largest)));
      partial.peaks[row] = hn::GetLane(largest);
      partial.totals[row] = partial.totals[row] * fade + sum_of(d, total);
      float* sums = partial.sums + row * value_dim_;
      for_each_vector(value_dim_, [&](auto part, int64_t i) HWY_ATTR {
        hn::StoreU(hn::Mul(hn::LoadU(part, sums + i), hn::Set(part, fade)), part, sums + i);
      });
    }
  }

  template <typename Stored, class Tile>
  HWY_INLINE void add_values(int64_t column, int64_t keys, const std::byte* const* pages,
                             const Scores& weights, const Partial& partial) const {
    const int64_t head_dim = head_dim_;
    Tile tile;
    tile.load(partial.sums + column, head_dim);
    for (int64_t first = 0; first < keys; first += kPageTokens) {
      const Stored* values = reinterpret_cast<const Stored*>(pages[first / kPageTokens]) +
                             head_dim * kPageTokens + column;
      const int64_t end = std::min(first + kPageTokens, keys);
      for (int64_t key = first; key < end; ++key, values += head_dim) {
        tile.add_outer(&weights[0][key], kSpan, values);
      }
    }
    tile.store(partial.sums + column, head_dim);
  }

  /// The values of a latent cache lie as its keys do, so each sum is a dot product along the
  /// tokens. It takes two columns at a time.
  template <int Rows, typename Stored>
  HWY_NOINLINE void add_latents(int64_t keys, const std::byte* const* pages, Scores& weights,
                                const Partial& partial) const {
    const Floats d;
    const int64_t whole = keys / kLanes * kLanes;
    const auto is_written = hn::FirstN(d, keys - whole);
    for (int row = 0; row < Rows; ++row) {
      std::fill(weights[row] + keys, weights[row] + round_up(keys, kLanes), 0.0F);
    }
    for (int64_t column = 0; column < value_dim_; column += 2) {
      RegisterTile<Rows, 2> tile;
      tile.clear();
      const auto add = [&](int64_t key, auto is_last) HWY_ATTR {
        const auto at = static_cast<uint64_t>(key);
        const Stored* stored = reinterpret_cast<const Stored*>(pages[at / kPageTokens]) +
                               column * kPageTokens + at % kPageTokens;
        Vector values[] = {widen(d, stored), widen(d, stored + kPageTokens)};
        if constexpr (is_last) {
          for (Vector& some : values) some = hn::IfThenElseZero(is_written, some);
        }
        SHARDFIT_UNROLLED
        for (int i = 0; i < 2 * Rows; ++i) {
          tile.sums[i] = hn::MulAdd(hn::Load(d, &weights[i / 2][key]), values[i % 2], tile.sums[i]);
        }
      };
      for (int64_t key = 0; key < whole; key += kLanes) add(key, std::false_type());
      if (whole < keys) add(whole, std::true_type());
      SHARDFIT_UNROLLED
      for (int i = 0; i < 2 * Rows; ++i) {
        partial.sums[i / 2 * value_dim_ + column + i % 2] += sum_of(d, tile.sums[i]);
      }
    }
  }

  const op::Attention& attention_;
  const HostCall& call_;
  QueryTile tile_;
  int64_t head_dim_;
  int64_t value_dim_;
  int64_t group_;
};

/// Numbers the query tiles of some tokens without storing them. They are asked for in rising order.
class TileFinder {
 public:
  TileFinder(const op::Attention& attention, const HostCall& call, Range tokens)
      : call_(call),
        kv_heads_(attention.layout.heads),
        group_(attention.queries.width / attention.keys.width),
        end_(tokens.end),
        run_{tokens.begin, tokens.begin} {}

  /// False past the last tile.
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
  // A run is as many neighbouring tokens as belong to one sequence.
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

/// Into how many parts to cut each tile's keys, so that a few long tiles load all workers evenly.
int64_t context_parts(const op::Attention& attention, const Team& team, Range tokens,
                      int64_t tiles) {
  const int64_t workers = team.worker.count();
  const auto room = static_cast<int64_t>(team.call.regions.workspace.bytes / sizeof(float)) /
                    partial_floats(attention.layout.value_dim());
  if (tiles >= 4 * workers) return 1;
  int64_t longest = 0;
  for (int64_t row = tokens.begin; row < tokens.end; ++row) {
    const int64_t position = team.call.token(row).position;
    longest = std::max(longest, position + 1 - attention.first_visible(position));
  }
  const int64_t even = workers / std::gcd(workers, tiles);
  return std::max<int64_t>(1, std::min({even, room / tiles, 2 * longest / kSplitContext}));
}

void attend(const op::Attention& attention, const Team& team, Range tokens) {
  const HostCall& call = team.call;
  const int64_t value_dim = attention.layout.value_dim();
  const int64_t tiles = TileFinder(attention, call, tokens).count();
  const int64_t parts = context_parts(attention, team, tokens, tiles);
  TileFinder finder(attention, call, tokens);
  QueryTile tile;
  if (parts == 1) {
    HWY_ALIGN float partial[partial_floats(kLargestHeadDim)];
    while (finder.find(team.claim(), tile)) {
      const TileAttention work(attention, call, tile);
      work.attend(0, 1, Partial(partial, value_dim));
      work.finish(partial, 1);
    }
    return;
  }

  const auto partial = [&](int64_t task) {
    return host_address<float>(call.regions.workspace) + task * partial_floats(value_dim);
  };
  for (int64_t task = team.claim(); finder.find(task / parts, tile); task = team.claim()) {
    TileAttention(attention, call, tile)
        .attend(task % parts, parts, Partial(partial(task), value_dim));
  }
  team.worker.barrier();
  TileFinder merger(attention, call, tokens);
  for (int64_t index = team.worker.index(); merger.find(index, tile);
       index += team.worker.count()) {
    TileAttention(attention, call, tile).finish(partial(index * parts), parts);
  }
}
