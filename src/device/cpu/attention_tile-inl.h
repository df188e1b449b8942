// Paged attention for one tile of queries, with an online softmax.
//
// A tile holds up to six queries that share a KV head (GQA). They come from consecutive tokens of
// one sequence. Keys and values are read only once for the whole tile.
//
// The keys are cut into spans at fixed positions. Each span gives a partial result of its own, and
// the partial results are merged in order. So a query's result does not depend on its tile, or on
// how the spans are divided among workers.

constexpr int kPageVectors = kPageTokens / kLanes;
constexpr int64_t kSpanPages = 16;
constexpr int64_t kSpan = kSpanPages * kPageTokens;
/// With one vector to a page, a register tile needs several pages to keep the multipliers busy.
constexpr int kTilePages = kPageVectors == 1 ? kTileVectors : 1;

struct QueryTile {
  int64_t kv_head = 0;
  int64_t first_token = 0;
  /// A query's index is (token - `first_token`) * GQA group size + its head within the group.
  Range queries;
};

/// A tile's unnormalized attention result over part of its keys. `partial_floats` gives its size.
struct Partial {
  Partial(float* memory, int64_t head_dim)
      : sums(memory), max_scores(memory + kQueryTile * head_dim), totals(max_scores + kQueryTile) {}

  void clear(int64_t row, int64_t value_dim) const {
    std::fill_n(sums + row * value_dim, value_dim, 0.0F);
    max_scores[row] = kNoScore;
    totals[row] = 0;
  }

  /// Adds one row of the result over the following keys.
  void merge(const Partial& next, int64_t row, int64_t value_dim) const {
    const OneFloat one;
    const float difference = next.max_scores[row] - max_scores[row];
    const float decay = hn::GetLane(exponential(one, hn::Set(one, -std::abs(difference))));
    const float own = difference > 0 ? decay : 1;
    const float added = difference > 0 ? 1 : decay;
    const auto mix = [&](auto d, float* to, const float* from) HWY_ATTR {
      const auto kept = hn::Mul(hn::LoadU(d, to), hn::Set(d, own));
      hn::StoreU(hn::MulAdd(hn::LoadU(d, from), hn::Set(d, added), kept), d, to);
    };
    max_scores[row] = std::max(max_scores[row], next.max_scores[row]);
    mix(one, totals + row, next.totals + row);
    for_each_vector(value_dim, [&](auto d, int64_t i) HWY_ATTR {
      mix(d, sums + row * value_dim + i, next.sums + row * value_dim + i);
    });
  }

  /// The maximum over no keys. It is finite, so that masked keys get zero weights instead of NaN.
  static constexpr float kNoScore = std::numeric_limits<float>::lowest();

  float* sums;
  float* max_scores;
  float* totals;
};

/// A register tile whose rows span `Pages` runs of `kPageTokens` elements of the KV cache.
template <int Rows, typename Stored, int Pages = 1>
struct PageTile : RegisterTile<Rows, Pages * kPageVectors> {
  HWY_INLINE PageTile() {}
};

#if HWY_TARGET == HWY_AVX2
/// Interleaving with zeros upcasts bf16 in half the instructions. Interleaving works within 128-bit
/// blocks, so the registers hold each row with its two middle quarters swapped.
template <int Rows>
struct PageTile<Rows, Bf16, 1> : RegisterTile<Rows, 2> {
  HWY_INLINE PageTile() {}

  HWY_INLINE void load(const float* from, int64_t stride) {
    RegisterTile<Rows, 2>::load(from, stride);
    swap_quarters();
  }
  HWY_INLINE void store(float* to, int64_t stride) {
    swap_quarters();
    RegisterTile<Rows, 2>::store(to, stride);
  }
  HWY_INLINE void add_outer(const float* left, int64_t left_stride, const Bf16* right) {
    const hn::Repartition<uint16_t, Floats> d;
    const auto bits = hn::LoadU(d, reinterpret_cast<const uint16_t*>(right));
    this->add_row(left, left_stride,
                  {hn::BitCast(Floats(), hn::InterleaveLower(d, hn::Zero(d), bits)),
                   hn::BitCast(Floats(), hn::InterleaveUpper(d, hn::Zero(d), bits))});
  }

 private:
  HWY_INLINE void swap_quarters() {
    SHARDFIT_UNROLLED
    for (int i = 0; i < 2 * Rows; i += 2) {
      const Vector first = this->sums[i];
      this->sums[i] = hn::ConcatLowerLower(Floats(), this->sums[i + 1], first);
      this->sums[i + 1] = hn::ConcatUpperUpper(Floats(), this->sums[i + 1], first);
    }
  }
};
#endif

/// Stores the sum of the lanes of each of four vectors.
HWY_INLINE void store_four_sums(Vector a, Vector b, Vector c, Vector d, float* out) {
  const auto fold = [](auto blocks, Vector left, Vector right) HWY_ATTR SHARDFIT_INLINE {
    Words evens;
    Words odds;
    unzip<blocks()>(hn::BitCast(Ints(), left), hn::BitCast(Ints(), right), evens, odds);
    return hn::Add(hn::BitCast(Floats(), evens), hn::BitCast(Floats(), odds));
  };
  const std::false_type words;
  Vector sums = fold(words, fold(words, a, b), fold(words, c, d));
  SHARDFIT_UNROLLED
  for (int64_t lanes = kLanes; lanes > 4; lanes /= 2) sums = fold(std::true_type(), sums, sums);
  HWY_ALIGN float all[kLanes];
  hn::Store(sums, Floats(), all);
  std::memcpy(out, all, 4 * sizeof(float));
}

class TileAttention {
 public:
  TileAttention(const op::Attention& attention, const WorkerContext& ctx, const QueryTile& tile)
      : attention_(attention),
        call_(ctx.call),
        tile_(tile),
        head_dim_(attention.layout.head_dim),
        value_dim_(attention.layout.value_dim()),
        group_(attention.queries.width / attention.keys.width),
        uses_bf16_(attention.quantize_activations && ctx.extension == Extension::bf16 &&
                   head_dim_ % (2 * kLanes) == 0 && value_dim_ % 4 == 0),
        keys_{attention.first_visible(position(0)) / kPageTokens * kPageTokens,
              position(rows() - 1) + 1} {}

  int64_t rows() const { return tile_.queries.size(); }
  /// Returns the indices of the spans that the tile can see.
  Range spans() const { return {keys_.begin / kSpan, ceil_div(keys_.end, kSpan)}; }

  /// With `Output::merged`, the spans' results are merged into the first partial result at
  /// `partials`. With `Output::separate`, each span fills the next partial result.
  enum class Output { merged, separate };
  HWY_NOINLINE void attend(Range some_spans, float* partials, Output output) const {
    const Range keys = some_spans.scaled(kSpan).intersect(keys_);
    if (keys.empty()) return;
    with_constant<kQueryTile>(rows(), [&](auto count) HWY_ATTR {
      constexpr int kRows = count();
      switch (attention_.layout.encoding) {
        case KvEncoding::f32:
          return attend_to<kRows, float, false>(keys, partials, output);
        case KvEncoding::bf16:
          return with_bf16(uses_bf16_, [&](auto pairs) HWY_ATTR {
            attend_to<kRows, Bf16, pairs()>(keys, partials, output);
          });
        case KvEncoding::int8:
          return attend_to<kRows, int8_t, false>(keys, partials, output);
      }
    });
  }

  /// Normalizes one row of the result over all keys, and writes it to the output.
  void finish(const Partial& all, int64_t row) const {
    const float sink_weight = attention_.sinks ? std::exp(sink(row) - all.max_scores[row]) : 0;
    scale_row(all.sums + row * value_dim_, 1 / (all.totals[row] + sink_weight),
              host_row(attention_.out, token(row)) + head(row) * value_dim_, value_dim_);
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
  float sink(int64_t row) const { return host_value(*attention_.sinks, head(row)); }

  /// With `Pairs`, the queries and the softmax weights are rounded to bf16.
  template <int Rows, typename Stored, bool Pairs>
  HWY_NOINLINE void attend_to(Range keys, float* partials, Output output) const {
    HWY_ALIGN float queries[kQueryTile * kMaxKeyDim];
    HWY_ALIGN Scores scores;
    HWY_ALIGN float later[partial_floats(kMaxHeadDim)];
    const std::byte* pages[2 * kSpanPages];  // The pages of this span and the next.
    const auto span_from = [&](int64_t start) {
      return Range{start, std::min((start / kSpan + 1) * kSpan, keys.end)};
    };
    find_pages(span_from(keys.begin), pages + kSpanPages);
    load_queries(queries, Pairs);

    for (Range span = span_from(keys.begin); !span.empty(); span = span_from(span.end)) {
      std::copy_n(pages + kSpanPages, kSpanPages, pages);
      if (span.end < keys.end) find_pages(span_from(span.end), pages + kSpanPages);
      for (int64_t page = 0; page * kPageTokens < span.size(); page += kTilePages) {
        score<Rows, Stored, Pairs>(queries, pages + page, &scores[0][page * kPageTokens]);
      }
      const bool is_merged = output == Output::merged && span.begin > keys.begin;
      const Partial partial(is_merged ? later : partials, value_dim_);
      softmax_span(span, pages, scores, partial);
      weigh_values<Rows, Stored, Pairs>(span.size(), pages, scores, partial);
      for (int64_t row = 0; is_merged && row < Rows; ++row) {
        Partial(partials, value_dim_).merge(partial, row, value_dim_);
      }
      if (output == Output::separate) partials += partial_floats(value_dim_);
    }
  }

  template <int Rows, typename Stored, bool Pairs>
  HWY_INLINE void weigh_values(int64_t keys, const std::byte* const* pages, Scores& weights,
                               const Partial& partial) const {
    for (int row = 0; Pairs && row < Rows; ++row) {
      round_row_to_bf16(weights[row], round_up(keys, kPageTokens), weights[row]);
    }
    if (attention_.layout.latent_dim > 0) {
      if constexpr (Pairs) return add_mla_value_pairs<Rows>(keys, pages, weights, partial);
      return add_mla_values<Rows, Stored>(keys, pages, weights, partial);
    }
    int64_t column = 0;
    const auto add_columns = [&](int64_t width, const auto& add) HWY_ATTR {
      for (; column + width <= head_dim_; column += width) {
        (this->*add)(column, keys, pages, weights, partial);
      }
    };
    if constexpr (Pairs) {
      add_columns(4 * kLanes, &TileAttention::add_value_pairs<Rows, 4>);
      add_columns(2 * kLanes, &TileAttention::add_value_pairs<Rows, 2>);
    } else {
      add_columns(
          kTilePages * kPageTokens,
          &TileAttention::add_values<Stored, PageTile<Rows, Stored, kTilePages>, kTilePages>);
      add_columns(kPageTokens, &TileAttention::add_values<Stored, PageTile<Rows, Stored>, 1>);
      add_columns(1, &TileAttention::add_values<Stored, RegisterTile<Rows, 1, OneFloat>, 1>);
    }
  }

  /// Fills all `kSpanPages` entries of `pages`. If the keys end early, their last page is repeated.
  HWY_NOINLINE void find_pages(Range keys, const std::byte** pages) const {
    const int64_t count = std::min(kSpanPages, ceil_div(keys.size(), kPageTokens));
    for (int64_t page = 0; page < count; ++page) {
      pages[page] = call_.cached_head(attention_, call_.token(tile_.first_token),
                                      keys.begin + page * kPageTokens, tile_.kv_head);
    }
    std::fill(pages + count, pages + kSpanPages, pages[count - 1]);
  }

  /// Computes the scores of `kTilePages` pages. Pages are not contiguous, so this prefetches their
  /// values. The pass over the values then prefetches the keys of the next span.
  template <int Rows, typename Stored, bool Pairs>
  HWY_NOINLINE void score(const float* queries, const std::byte* const* pages,
                          float* scores) const {
    const int64_t head_dim = head_dim_;
    const Stored* keys[kTilePages];
    const Stored* ahead[kTilePages];
    SHARDFIT_UNROLLED
    for (int p = 0; p < kTilePages; ++p) {
      keys[p] = reinterpret_cast<const Stored*>(pages[p]);
      ahead[p] = attention_.layout.latent_dim > 0
                     ? reinterpret_cast<const Stored*>(pages[p + kTilePages])
                     : keys[p] + head_dim * kPageTokens;
    }
    std::conditional_t<Pairs, Bf16Tile<Rows, kTilePages>, PageTile<Rows, Stored, kTilePages>> tile;
    tile.clear();
#pragma GCC unroll 2
    for (int64_t i = 0; i < (Pairs ? head_dim / 2 : head_dim); ++i) {
      const int64_t at = i * (Pairs ? 2 : 1) * kPageTokens;
      std::conditional_t<Pairs, Words, Vector> row[kTilePages];
      SHARDFIT_UNROLLED
      for (int p = 0; p < kTilePages; ++p) {
        prefetch<Cache::l2>(ahead[p] + at, 0);
        if constexpr (Pairs) {
          row[p] = interleave_halves(load_words(keys[p] + at));
        } else {
          row[p] = upcast(Floats(), keys[p] + at);
        }
      }
      if constexpr (kTilePages > 1) {
        tile.add_row(queries + i, kMaxKeyDim, row);
      } else {
        tile.add_outer(queries + i, kMaxKeyDim, keys[0] + at);
      }
    }
    tile.store(scores, kSpan);
  }

  HWY_NOINLINE void load_queries(float* queries, bool as_pairs) const {
    for (int64_t row = 0; row < rows(); ++row, queries += kMaxKeyDim) {
      scale_row(host_row(attention_.queries, token(row)) + head(row) * head_dim_, attention_.scale,
                queries, head_dim_);
      if (as_pairs) round_row_to_bf16(queries, head_dim_, queries);
    }
  }

  /// For an int8 KV cache, multiplies a row by the per-token scales at `offset` in the pages.
  void rescale(float* row, int64_t keys, const std::byte* const* pages, uint64_t offset) const {
    if (attention_.layout.encoding != KvEncoding::int8) return;
    const Floats d;
    for (int64_t key = 0; key < keys; key += kLanes) {
      const auto* scales = reinterpret_cast<const float*>(pages[key / kPageTokens] + offset);
      const Vector scale = hn::LoadU(d, scales + key % kPageTokens);
      hn::Store(hn::Mul(hn::Load(d, row + key), scale), d, row + key);
    }
  }

  /// Turns a span's scores into softmax weights, relative to the span's maximum.
  HWY_NOINLINE void softmax_span(Range span, const std::byte* const* pages, Scores& scores,
                                 const Partial& partial) const {
    constexpr float kMaskedScore = -std::numeric_limits<float>::infinity();
    const Floats d;
    const int64_t keys = round_up(span.size(), kPageTokens);
    for (int64_t row = 0; row < rows(); ++row) {
      float* weights = scores[row];
      rescale(weights, keys, pages, attention_.layout.scales_offset());
      for (int64_t key = 0; attention_.soft_cap != 0 && key < keys; key += kLanes) {
        hn::Store(soft_capped(d, hn::Load(d, weights + key), attention_.soft_cap), d,
                  weights + key);
      }
      // Masking overwrites the scores instead of adding to them, because the unused end of a page
      // may hold anything, including NaN.
      const auto slot = [&](int64_t key) {
        return weights + std::clamp<int64_t>(key - span.begin, 0, keys);
      };
      std::fill(weights, slot(attention_.first_visible(position(row))), kMaskedScore);
      std::fill(slot(position(row) + 1), weights + keys, kMaskedScore);

      Vector largest = hn::Set(d, Partial::kNoScore);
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
      partial.max_scores[row] = hn::GetLane(largest);
      partial.totals[row] = sum_of(d, total);
    }
  }

  /// `Tile` spans `Runs` runs of up to `kPageTokens` columns.
  template <typename Stored, class Tile, int Runs>
  HWY_NOINLINE void add_values(int64_t column, int64_t keys, const std::byte* const* pages,
                               const Scores& weights, const Partial& partial) const {
    const int64_t head_dim = head_dim_;
    Tile tile;
    tile.clear();
    for (int64_t first = 0; first < keys; first += kPageTokens) {
      const Stored* values = reinterpret_cast<const Stored*>(pages[first / kPageTokens]) +
                             head_dim * kPageTokens + column;
      const Stored* ahead =
          reinterpret_cast<const Stored*>(pages[kSpanPages + first / kPageTokens]) +
          column * kPageTokens;
      const float* weight = &weights[0][first];
      const auto add = [&](int64_t key) HWY_ATTR SHARDFIT_INLINE {
        prefetch<Cache::l2>(ahead + key * Runs * kPageTokens,
                            Range{0, Runs * kPageTokens * sizeof(Stored)});
        tile.add_outer(weight + key, kSpan, values + key * head_dim);
      };
      if (Runs == 1 && first + kPageTokens <= keys) {
#pragma GCC unroll 4
        for (int64_t key = 0; key < kPageTokens; ++key) add(key);
      } else {
        for (int64_t key = 0; key < std::min(kPageTokens, keys - first); ++key) add(key);
      }
    }
    tile.store(partial.sums + column, head_dim);
  }

  /// Like `add_values`, but takes two keys at a time. `weights` holds bf16 pairs.
  template <int Rows, int Vectors>
  HWY_NOINLINE void add_value_pairs(int64_t column, int64_t keys, const std::byte* const* pages,
                                    const Scores& weights, const Partial& partial) const {
    const int64_t head_dim = head_dim_;
    Bf16Tile<Rows, Vectors> tile;
    tile.clear();
    for (int64_t key = 0; key < keys; key += 2) {
      const auto page = static_cast<uint64_t>(key) / kPageTokens;
      const auto slot = static_cast<uint64_t>(key) % kPageTokens;
      const Bf16* first =
          reinterpret_cast<const Bf16*>(pages[page]) + (kPageTokens + slot) * head_dim + column;
      // The slot after the last key may hold NaN. Its weight is zero, so any other value will do.
      const Bf16* second = key + 1 < keys ? first + head_dim : first;
      const Bf16* ahead = reinterpret_cast<const Bf16*>(pages[kSpanPages + page]) +
                          column * kPageTokens + slot * Vectors * kLanes;
      Words row[Vectors];
      SHARDFIT_UNROLLED
      for (int v = 0; v < Vectors; ++v) {
        prefetch<Cache::l2>(ahead, v * kCacheLine);
        const hn::Half<Bytes> half;
        const auto load = [&](const Bf16* values) HWY_ATTR {
          return hn::LoadU(half, reinterpret_cast<const uint8_t*>(values + v * kLanes));
        };
        row[v] =
            interleave_halves(hn::BitCast(Ints(), hn::Combine(Bytes(), load(second), load(first))));
      }
      tile.add_row(&weights[0][key / 2], kSpan, row);
    }
    tile.store(partial.sums + column, head_dim);
  }

  /// An MLA cache stores its values in the layout of keys, so each sum is a dot product along the
  /// tokens. This computes two columns at a time.
  template <int Rows, typename Stored>
  HWY_NOINLINE void add_mla_values(int64_t keys, const std::byte* const* pages, Scores& weights,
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
        Vector values[] = {upcast(d, stored), upcast(d, stored + kPageTokens)};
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
        partial.sums[i / 2 * value_dim_ + column + i % 2] = sum_of(d, tile.sums[i]);
      }
    }
  }

  /// Like `add_mla_values`, but takes two pages and four columns at a time. `weights` holds bf16
  /// pairs.
  template <int Rows>
  HWY_NOINLINE void add_mla_value_pairs(int64_t keys, const std::byte* const* pages,
                                        const Scores& weights, const Partial& partial) const {
    constexpr int64_t kStep = 2 * kPageTokens;
    const hn::Half<Shorts> half;
    for (int64_t column = 0; column < value_dim_; column += 4) {
      RegisterTile<Rows, 4> tile;
      tile.clear();
      for (int64_t key = 0; key < keys; key += kStep) {
        const auto is_written = hn::FirstN(Shorts(), std::min(keys - key, kStep));
        const std::byte* const* two = pages + static_cast<uint64_t>(key) / kPageTokens;
        Words values[4];
        SHARDFIT_UNROLLED
        for (int c = 0; c < 4; ++c) {
          const auto load = [&](const std::byte* page) HWY_ATTR {
            return hn::LoadU(half,
                             reinterpret_cast<const int16_t*>(page) + (column + c) * kPageTokens);
          };
          const auto both = hn::Combine(Shorts(), load(two[1]), load(two[0]));
          values[c] = hn::BitCast(Ints(), hn::IfThenElseZero(is_written, both));
        }
        SHARDFIT_UNROLLED
        for (int row = 0; row < Rows; ++row) {
          const Words pairs = load_words(&weights[row][key / 2]);
          SHARDFIT_UNROLLED
          for (int c = 0; c < 4; ++c) {
            multiply_add<Product::bf16>(tile.sums[row * 4 + c], values[c], pairs);
          }
        }
      }
      SHARDFIT_UNROLLED
      for (int row = 0; row < Rows; ++row) {
        const Vector* sums = tile.sums + row * 4;
        store_four_sums(sums[0], sums[1], sums[2], sums[3],
                        partial.sums + row * value_dim_ + column);
      }
    }
  }

  const op::Attention& attention_;
  const HostCall& call_;
  QueryTile tile_;
  int64_t head_dim_;
  int64_t value_dim_;
  int64_t group_;
  bool uses_bf16_;
  Range keys_;  // The keys that any of the queries can see, from the start of a page.
};
