// Low-precision matmuls of several tokens.
//
// A tile is a few weight rows over a part of K. It is transposed into the L1 cache, so that each
// lane holds one row. All tokens then run against it, a strip at a time. A strip broadcasts one
// word of each token's input, and multiplies it by one "line" of the tile: that word of all its
// rows.

constexpr int kLineVectors = 2;
constexpr int64_t kLineWords = kLineVectors * kLanes;
/// The sums of a strip, one line and one input fit in the 16 or 32 vector registers.
constexpr int kStripTokens = kTileVectors == 4 ? 12 : 6;
/// A tile takes 16 KiB, which leaves room in the L1 cache for the inputs that stream past it.
constexpr int64_t kTileLines = std::min<int64_t>(16384 / sizeof(float) / kLineWords, 256);
/// This many tiles side by side share each part of the input while it is in the L2 cache.
constexpr int64_t kPanelTiles = 64 / kLineWords;
/// A longer call is computed in parts, which bounds the memory for the totals.
constexpr int64_t kMaxPanelTokens = 264;

/// The operands that all strips of one tile share.
struct Tile {
  const QuantizedInput& input;
  // The input of the first token, at the tile's first column.
  const std::byte* values;
  const SegmentInfo* infos;
  const int32_t* lines;
  const int32_t* end;
  int64_t first_segment;  ///< An index into `scales`.
  /// One for each vector of a line, or null for an unquantized weight.
  const SegmentScales* scales;
  bool has_zeros;
  /// How far each step of a strip prefetches, in bytes.
  int64_t read_ahead_step;
};

/// Transposes a range of K of `kLanes` rows into one vector of each line. It prefetches up to half
/// as many bytes as it reads, in `sixteenths`.
template <Encoding E, Product P>
HWY_NOINLINE void decode_lines(const Planes& planes, Range rows, Range k_range, int32_t* lines,
                               ReadAhead& read_ahead, int64_t sixteenths) {
  using Format = Codes<E, P>;
  const int64_t ahead_step = 4 * Format::kBytes * sixteenths / 16;
  CodeRows source(planes, rows, P != Product::bf16);
  ReadAhead ahead = read_ahead;
  for (int64_t k = k_range.begin; k < k_range.end; k += Format::kColumns) {
    int64_t stride = 0;
    const uint8_t* codes = source.at(k / Format::kColumns * Format::kBytes, kVectorBytes, stride);
    Words words[kLanes];
    transpose_words(
        [&](int row) HWY_ATTR SHARDFIT_INLINE {
          if (row % 4 == 0) ahead.advance<ceil_div(2 * Format::kBytes, kCacheLine)>(ahead_step);
          Words loaded = Format::load(codes);
          pin(loaded);
          codes += stride;
          asm("" : "+r"(codes));  // Stops GCC from holding every row's address on the stack.
          return loaded;
        },
        words);
    SHARDFIT_UNROLLED
    for (const Words& word : words) {
      Words parts[Format::kParts];
      Format::split(word, parts);
      SHARDFIT_UNROLLED
      for (const Words& part : parts) {
        hn::Store(part, Ints(), lines);
        lines += kLineWords;
      }
    }
  }
  read_ahead = ahead;
}

/// The sums of a strip. They stay in registers, except with `Product::int8_pairs`.
template <Product P, int Tokens>
struct StripSums {
  static constexpr int64_t kTokenBytes = kBlockColumns * value_bytes(P);
  /// SMMLA takes tokens in pairs.
  static constexpr int kPaired = P == Product::int8_matrix ? Tokens / 2 * 2 : 0;

  // GCC would compile an implicit constructor without the target's SIMD instructions.
  HWY_INLINE StripSums() {}

  HWY_INLINE void start(const SegmentInfo* infos) {
    each([&](Words& sum, int t, int /*v*/) HWY_ATTR SHARDFIT_INLINE {
      sum = hn::Set(Ints(), P == Product::bf16 ? 0 : infos[t].offset);
      if (P != Product::int8_pairs) pin(sum);
    });
  }

  /// `lines` points at the first line of the segment.
  HWY_INLINE void start_with_outliers(const SegmentInfo* infos, const int32_t* lines) {
    const Ints d;
    each([&](Words& sum, int t, int v) HWY_ATTR SHARDFIT_INLINE {
      const Words weights = hn::Load(d, lines + infos[t].outlier_line * kLineWords + v * kLanes);
      sum = multiply_high_bytes<P>(weights, hn::Set(d, infos[t].outlier_word));
      add_in_place<Ints>(sum, hn::Set(d, infos[t].offset));
    });
  }

  /// Calls `body(sum, token, vector of the line)` for each sum.
  template <class Body>
  HWY_INLINE void each(const Body& body) {
    SHARDFIT_UNROLLED
    for (int t = 0; t < Tokens; ++t) {
      SHARDFIT_UNROLLED
      for (int v = 0; v < kLineVectors; ++v) body(sums[t][v], t, v);
    }
  }

  /// Adds the products of `Lines` lines. `in` points at the first token's words.
  template <int Lines>
  HWY_INLINE void add(const std::byte* in, const int32_t* lines) {
    if constexpr (P == Product::int8_pairs) {
      Words shorts[Tokens][kLineVectors];
      add_lines<Lines>(in, lines, shorts);
      each([&](Words& sum, int t, int v) HWY_ATTR SHARDFIT_INLINE {
        sum = hn::Add(sum, widen<P>(shorts[t][v]));
        asm volatile("" : "+m"(sum));  // The 16-bit sums need the registers.
      });
    } else {
      if constexpr (kPaired > 0) add_pairs<Lines>(in, lines);
      if constexpr (kPaired < Tokens) add_lines<Lines>(in, lines, sums);
    }
  }

  /// Converts between one vector of sums per token and the 2x2 blocks of SMMLA, in either
  /// direction.
  HWY_INLINE void regroup() {
    SHARDFIT_UNROLLED
    for (int t = 0; t < kPaired; t += 2) {
      SHARDFIT_UNROLLED
      for (int v = 0; v < kLineVectors; ++v) {
        const Words first = sums[t][v];
        sums[t][v] = hn::ConcatLowerLower(Ints(), sums[t + 1][v], first);
        sums[t + 1][v] = hn::ConcatUpperUpper(Ints(), sums[t + 1][v], first);
      }
    }
  }

  Words sums[Tokens][kLineVectors];

 private:
  template <int Lines>
  static HWY_INLINE void add_lines(const std::byte* in, const int32_t* lines,
                                   Words (&to)[Tokens][kLineVectors]) {
    SHARDFIT_UNROLLED
    for (int line = 0; line < Lines; ++line) {
      Words weights[kLineVectors];
      SHARDFIT_UNROLLED
      for (int v = 0; v < kLineVectors; ++v) {
        weights[v] = hn::Load(Ints(), lines + line * kLineWords + v * kLanes);
      }
      SHARDFIT_UNROLLED
      for (int t = kPaired; t < Tokens; ++t) {
        const Words word = hn::Set(Ints(), word_at(in + t * kTokenBytes + line * 4));
        SHARDFIT_UNROLLED
        for (int v = 0; v < kLineVectors; ++v) {
          if (P == Product::int8_pairs && line == 0) {
            to[t][v] = multiply<P>(weights[v], word);
          } else {
            multiply_add<P>(to[t][v], weights[v], word);
          }
        }
      }
    }
  }

  template <int Lines>
  HWY_INLINE void add_pairs(const std::byte* in, const int32_t* lines) {
    const Ints d;
    SHARDFIT_UNROLLED
    for (int line = 0; line < Lines; line += 2) {
      Words weights[2][kLineVectors];
      SHARDFIT_UNROLLED
      for (int v = 0; v < kLineVectors; ++v) {
        const Words first = hn::Load(d, lines + line * kLineWords + v * kLanes);
        const Words second = hn::Load(d, lines + (line + 1) * kLineWords + v * kLanes);
        weights[0][v] = hn::InterleaveLower(d, first, second);
        weights[1][v] = hn::InterleaveUpper(d, first, second);
      }
      SHARDFIT_UNROLLED
      for (int t = 0; t < kPaired; t += 2) {
        const hn::Half<Bytes> half;
        const auto* first = reinterpret_cast<const uint8_t*>(in + t * kTokenBytes + line * 4);
        const Words inputs = hn::BitCast(
            d, hn::Combine(Bytes(), hn::LoadU(half, first + kTokenBytes), hn::LoadU(half, first)));
        SHARDFIT_UNROLLED
        for (int i = 0; i < 2 * kLineVectors; ++i) {
          multiply_add_matrix(sums[t + i % 2][i / 2], weights[i % 2][i / 2], inputs);
        }
      }
    }
  }
};

/// Multiplies `Tokens` tokens by a tile, `Lines` lines in each step, and adds to their `totals`.
template <Product P, int Lines, int Tokens>
HWY_NOINLINE void multiply_strip(const Tile& tile, int64_t token, float* totals,
                                 ReadAhead& read_ahead) {
  constexpr int64_t kStepBytes = Lines * 4;
  constexpr int64_t kTokenBytes = StripSums<P, Tokens>::kTokenBytes;
  const Floats d;
  const QuantizedInput& input = tile.input;
  const int32_t* lines = tile.lines;
  const SegmentInfo* infos = tile.infos + token;
  const std::byte* block = tile.values + token * kTokenBytes;
  const int64_t ahead_step = tile.read_ahead_step;
  int64_t at = 0;  // The byte offset within each token's block.
  ReadAhead ahead = read_ahead;
  for (int64_t s = tile.first_segment; lines < tile.end; ++s, infos += input.tokens) {
    StripSums<P, Tokens> strip;
    has_outliers(P, input.segment) ? strip.start_with_outliers(infos, lines) : strip.start(infos);
    if (P != Product::bf16) prefetch_bytes<Tokens * sizeof(SegmentInfo)>(infos + Tokens, 0);
    strip.regroup();
    const int32_t* end =
        std::min(lines + input.segment * value_bytes(P) / 4 * kLineWords, tile.end);
    do {
      if (ahead_step <= kCacheLine) {
        ahead.advance<1>(ahead_step);
      } else if (ahead_step <= kLanes / 4 * kCacheLine) {
        ahead.advance<kLanes / 4>(ahead_step);
      } else {
        ahead.advance<kLanes / 2>(ahead_step);
      }
      // The inputs of the next strip follow those of this one.
      prefetch_bytes<Tokens * kStepBytes>(block, Tokens * (kTokenBytes + at));
      strip.template add<Lines>(block + at, lines);
      at += kStepBytes, lines += Lines * kLineWords;
    } while (lines < end);
    strip.regroup();
    if (at == kTokenBytes) at = 0, block += input.tokens * kTokenBytes;

    const auto update = [&](int t, int v, const auto& added_to) HWY_ATTR SHARDFIT_INLINE {
      float* total = totals + (t * kLineVectors + v) * kLanes;
      hn::Store(added_to(hn::Load(d, total)), d, total);
    };
    if (P == Product::bf16 && tile.scales == nullptr) {
      strip.each([&](Words sums, int t, int v) HWY_ATTR SHARDFIT_INLINE {
        update(t, v, [&](Vector total) HWY_ATTR { return hn::Add(total, hn::BitCast(d, sums)); });
      });
      continue;
    }
    // `Planes` gives the scales of e4m3 codes that are read as f16.
    const Vector unit = hn::Set(d, P == Product::bf16 ? 1 / unit_value(Encoding::e4m3) : 1);
    const SegmentScales* scales = tile.scales;
    const Vector factors[] = {hn::Mul(hn::Load(d, scales[0].scales[s]), unit),
                              hn::Mul(hn::Load(d, scales[1].scales[s]), unit)};
    const auto add_all = [&](bool has_zeros) HWY_ATTR SHARDFIT_INLINE {
      strip.each([&](Words sums, int t, int v) HWY_ATTR SHARDFIT_INLINE {
        if (P != Product::int8_pairs) pin(sums);
        update(t, v, [&](Vector total) HWY_ATTR {
          if (P == Product::bf16) return hn::MulAdd(hn::BitCast(d, sums), factors[v], total);
          return add_segment(total, sums, infos[t], factors[v], has_zeros, scales[v].zeros[s]);
        });
      });
    };
    P != Product::bf16&& tile.has_zeros ? add_all(true) : add_all(false);
  }
  read_ahead = ahead;
}

/// The functions that multiply by one encoding with one kind of product.
struct TileKernel {
  template <Encoding E, Product P, int Lines = 4>
  static TileKernel make() {
    TileKernel kernel{decode_lines<E, P>, Lines * 4 / value_bytes(P)};
    [&]<int... Index>(std::integer_sequence<int, Index...>) {
      ((kernel.multiply[Index] = multiply_strip<P, Lines, Index + 1>), ...);
    }
    (std::make_integer_sequence<int, kStripTokens>());
    return kernel;
  }

  void (*decode)(const Planes&, Range, Range, int32_t*, ReadAhead&, int64_t);
  int64_t step_columns;
  /// Entry i multiplies i + 1 tokens.
  void (*multiply[kStripTokens])(const Tile&, int64_t, float*, ReadAhead&);
};

/// Computes up to `kMaxPanelTokens` tokens by up to `kPanelTiles` tiles of the output.
HWY_NOINLINE void multiply_tiles(const TileKernel& kernel, const op::Linear& linear,
                                 const MatmulArgs& matmul, const Planes& planes,
                                 const QuantizedInput& input, Range tokens, Range columns) {
  HWY_ALIGN int32_t lines[kTileLines * kLineWords];
  HWY_ALIGN float totals[kPanelTiles * kMaxPanelTokens * kLineWords];
  SegmentScales scales[kPanelTiles][kLineVectors];
  const bool is_scaled = is_quantized(planes.matrix.encoding);
  const int64_t tiles = ceil_div(columns.size(), kLineWords);
  const int64_t tile_totals = tokens.size() * kLineWords;
  std::fill_n(totals, tiles * tile_totals, 0.0F);
  const int64_t strips = ceil_div(tokens.size(), kStripTokens);
  const int64_t strip_tokens = ceil_div(tokens.size(), strips);
  const int64_t tile_k = kTileLines * 4 * kBlockColumns / input.block_bytes;
  const int64_t bits = bits_of(planes.matrix.encoding);
  // A CPU drops prefetches that come faster than the memory answers. So the transposition and the
  // strips share them in proportion to their time.
  constexpr int64_t kDecodeTokens = 5;  // The transposition takes as long as this many tokens.
  const int64_t decode_sixteenths =
      std::min<int64_t>(8, 16 * kDecodeTokens / (kDecodeTokens + tokens.size()));
  const int64_t read_ahead_step =
      ceil_div(kLineWords * kernel.step_columns * bits / 8 * (16 - decode_sixteenths), 16 * strips);
  int64_t next_rows = columns.end * planes.row_bytes;
  if (is_scaled) planes.prefetch_scales(columns.shifted(columns.size()));

  for (int64_t k = 0; k < matmul.k_size; k += tile_k) {
    const Range k_range{k, std::min(k + tile_k, matmul.k_size)};
    const int64_t segment = k / input.segment;
    for (int64_t index = 0; index < tiles; ++index) {
      ReadAhead ahead{planes.codes, next_rows};
      next_rows += kLineWords * k_range.size() * bits / 8;
      for (int v = 0; v < kLineVectors; ++v) {
        // A vector past the last column repeats that column, and its results are dropped.
        const int64_t first =
            std::min(columns.begin + index * kLineWords + v * kLanes, columns.end - 1);
        const Range rows{first, std::min(first + kLanes, columns.end)};
        if (is_scaled && segment % SegmentScales::kSegments == 0) {
          ConvertedScales(planes, rows, k).transpose_into(scales[index][v]);
        }
        kernel.decode(planes, rows, k_range, lines + v * kLanes, ahead, decode_sixteenths);
      }
      const Tile tile{input,
                      input.block(k / kBlockColumns, 0),
                      input.infos + segment * input.tokens,
                      lines,
                      lines + ceil_div(k_range.size() * kTileLines, tile_k) * kLineWords,
                      segment % SegmentScales::kSegments,
                      is_scaled ? scales[index] : nullptr,
                      planes.zero_points != nullptr,
                      read_ahead_step};
      const bool is_last = k_range.end == matmul.k_size;
      const Range done =
          Range{0, kLineWords}.shifted(columns.begin + index * kLineWords).intersect(columns);
      for (int64_t t = 0; t < tokens.size(); t += strip_tokens) {
        const Range strip = Range{t, t + strip_tokens}.shifted(tokens.begin).intersect(tokens);
        float* sums = totals + index * tile_totals + t * kLineWords;
        if (is_last) prefetch_output(linear, strip, done);
        kernel.multiply[strip.size() - 1](tile, strip.begin, sums, ahead);
        if (is_last) finish_rows(linear, strip, done, sums, kLineWords);
      }
    }
  }
}

void tile_matmul(const TileKernel& kernel, const op::Linear& linear, const MatmulArgs& matmul,
                 const Planes& planes, const QuantizedInput& input, const WorkerContext& ctx) {
  // With few tokens the whole input fits in the L2 cache, and the matmul is close to memory-bound.
  // Each worker then reads one long run of rows, a tile at a time.
  const bool has_few_tokens = matmul.tokens <= 64;
  const int64_t width = (has_few_tokens ? 1 : kPanelTiles) * kLineWords;
  const auto multiply_range = [&](Range tokens, Range columns) HWY_ATTR {
    const int64_t parts = ceil_div(tokens.size(), kMaxPanelTokens);
    for (int64_t part = 0; part < parts; ++part) {
      const Range some = even_part(tokens.size(), kStripTokens, part, parts).shifted(tokens.begin);
      for (int64_t first = columns.begin; first < columns.end; first += width) {
        multiply_tiles(kernel, linear, matmul, planes, input, some,
                       {first, std::min(first + width, columns.end)});
      }
    }
  };
  if (has_few_tokens) return multiply_range({0, matmul.tokens}, worker_columns(matmul, ctx));
  for_each_panel(matmul, ctx, matmul.columns, multiply_range);
}
