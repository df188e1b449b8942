// Paged attention for one tile of queries, with an online softmax.
//
// A tile holds up to six queries that share a KV head (GQA). They come from consecutive tokens of
// one sequence. Keys and values are read only once for the whole tile.

constexpr int kPageVectors = kPageTokens / kLanes;
constexpr int64_t kSpanPages = 16;
/// A span is the block of keys whose scores are held at once.
constexpr int64_t kSpan = kSpanPages * kPageTokens;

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

  float* sums;
  float* max_scores;
  float* totals;
};

/// A register tile whose rows span `kPageTokens` consecutive elements of the KV cache.
template <int Rows, typename Stored>
struct PageTile : RegisterTile<Rows, kPageVectors> {
  HWY_INLINE PageTile() {}
};

#if HWY_TARGET == HWY_AVX2
/// Interleaving with zeros upcasts bf16 in half the instructions. Interleaving works within 128-bit
/// blocks, so the registers hold each row with its two middle quarters swapped.
template <int Rows>
struct PageTile<Rows, Bf16> : RegisterTile<Rows, 2> {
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

class TileAttention {
 public:
  TileAttention(const op::Attention& attention, const HostCall& call, const QueryTile& tile)
      : attention_(attention),
        call_(call),
        tile_(tile),
        head_dim_(attention.layout.head_dim),
        value_dim_(attention.layout.value_dim()),
        group_(attention.queries.width / attention.keys.width) {}

  /// Splits the keys that the tile can see into `parts`, and attends to one part.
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

  /// Merges `parts` consecutive partial results and writes the output.
  void finish(float* partials, int64_t parts) const {
    const auto part = [&](int64_t index) {
      return Partial(partials + index * partial_floats(value_dim_), value_dim_);
    };
    for (int64_t row = 0; row < tile_.queries.size(); ++row) {
      float max_score = sink(row);
      for (int64_t p = 0; p < parts; ++p) max_score = std::max(max_score, part(p).max_scores[row]);
      float total = attention_.sinks ? std::exp(sink(row) - max_score) : 0;
      for (int64_t p = 0; p < parts; ++p)
        total += part(p).totals[row] * std::exp(part(p).max_scores[row] - max_score);

      float* out = host_row(attention_.out, token(row)) + head(row) * value_dim_;
      std::fill_n(out, value_dim_, 0.0F);
      for (int64_t p = 0; p < parts; ++p) {
        const float weight = std::exp(part(p).max_scores[row] - max_score) / total;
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
    HWY_ALIGN float queries[kQueryTile * kMaxKeyDim];
    HWY_ALIGN Scores scores;
    const std::byte* pages[2 * kSpanPages];  // The pages of this span and the next.
    const int64_t head_dim = head_dim_;
    const bool is_mla = attention_.layout.latent_dim > 0;
    if (keys.empty()) return begin(queries, partial);
    find_pages(keys, pages + kSpanPages);
    begin(queries, partial);

    for (int64_t start = keys.begin; start < keys.end; start += kSpan) {
      const Range span{start, std::min(start + kSpan, keys.end)};
      std::copy_n(pages + kSpanPages, kSpanPages, pages);
      if (span.end < keys.end) find_pages({span.end, keys.end}, pages + kSpanPages);
      for (int64_t page = 0; page * kPageTokens < span.size(); ++page) {
        const auto* stored = reinterpret_cast<const Stored*>(pages[page]);
        // Pages are not contiguous. The pass over the keys prefetches their values, and the pass
        // over the values prefetches the keys of the next span.
        const Stored* ahead = is_mla ? reinterpret_cast<const Stored*>(pages[page + 1])
                                     : stored + head_dim * kPageTokens;
        score<Rows>(queries, stored, ahead, &scores[0][page * kPageTokens]);
      }
      softmax_span(span, pages, scores, partial);

      if (is_mla) {
        add_mla_values<Rows, Stored>(span.size(), pages, scores, partial);
        continue;
      }
      int64_t column = 0;
      for (; column + kPageTokens <= head_dim; column += kPageTokens) {
        add_values<Stored, PageTile<Rows, Stored>>(column, span.size(), pages, scores, partial);
      }
      for (; column < head_dim; ++column) {
        add_values<Stored, RegisterTile<Rows, 1, OneFloat>>(column, span.size(), pages, scores,
                                                            partial);
      }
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

  template <int Rows, typename Stored>
  HWY_NOINLINE void score(const float* queries, const Stored* keys, const Stored* ahead,
                          float* scores) const {
    const int64_t head_dim = head_dim_;
    PageTile<Rows, Stored> tile;
    tile.clear();
#pragma GCC unroll 2
    for (int64_t i = 0; i < head_dim; ++i) {
      prefetch(ahead + i * kPageTokens, 0);
      tile.add_outer(queries + i, kMaxKeyDim, keys + i * kPageTokens);
    }
    tile.store(scores, kSpan);
  }

  HWY_NOINLINE void begin(float* queries, const Partial& partial) const {
    for (int64_t row = 0; row < tile_.queries.size(); ++row) {
      const float* query = host_row(attention_.queries, token(row)) + head(row) * head_dim_;
      for_each_vector(head_dim_, [&](auto d, int64_t i) HWY_ATTR {
        const auto scaled = hn::Mul(hn::LoadU(d, query + i), hn::Set(d, attention_.scale));
        hn::StoreU(scaled, d, queries + row * kMaxKeyDim + i);
      });
      std::fill_n(partial.sums + row * value_dim_, value_dim_, 0.0F);
      // The initial maximum is finite, so that a span with no visible key gets zero weights instead
      // of NaN.
      partial.max_scores[row] = std::numeric_limits<float>::lowest();
      partial.totals[row] = 0;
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

  /// Turns a span's scores into softmax weights, and rescales the sums of earlier spans to the new
  /// maximum.
  HWY_NOINLINE void softmax_span(Range span, const std::byte* const* pages, Scores& scores,
                                 const Partial& partial) const {
    constexpr float kMaskedScore = -std::numeric_limits<float>::infinity();
    const Floats d;
    const int64_t keys = round_up(span.size(), kPageTokens);
    for (int64_t row = 0; row < tile_.queries.size(); ++row) {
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

      Vector largest = hn::Set(d, partial.max_scores[row]);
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

      const float decay =
          hn::GetLane(exponential(d, hn::Sub(hn::Set(d, partial.max_scores[row]), largest)));
      partial.max_scores[row] = hn::GetLane(largest);
      partial.totals[row] = partial.totals[row] * decay + sum_of(d, total);
      float* sums = partial.sums + row * value_dim_;
      for_each_vector(value_dim_, [&](auto part, int64_t i) HWY_ATTR {
        hn::StoreU(hn::Mul(hn::LoadU(part, sums + i), hn::Set(part, decay)), part, sums + i);
      });
    }
  }

  template <typename Stored, class Tile>
  HWY_NOINLINE void add_values(int64_t column, int64_t keys, const std::byte* const* pages,
                               const Scores& weights, const Partial& partial) const {
    const int64_t head_dim = head_dim_;
    Tile tile;
    tile.load(partial.sums + column, head_dim);
    for (int64_t first = 0; first < keys; first += kPageTokens) {
      const Stored* values = reinterpret_cast<const Stored*>(pages[first / kPageTokens]) +
                             head_dim * kPageTokens + column;
      const Stored* ahead =
          reinterpret_cast<const Stored*>(pages[kSpanPages + first / kPageTokens]) +
          column * kPageTokens;
      const float* weight = &weights[0][first];
      const auto add = [&](int64_t key) HWY_ATTR {
        prefetch(ahead + key * kPageTokens, 0);
        tile.add_outer(weight + key, kSpan, values + key * head_dim);
      };
      if (first + kPageTokens <= keys) {
#pragma GCC unroll 4
        for (int64_t key = 0; key < kPageTokens; ++key) add(key);
      } else {
        for (int64_t key = 0; key < keys - first; ++key) add(key);
      }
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
