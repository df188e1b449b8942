// The GEMM used in training. A worker packs a cache-sized block (panel) of the right matrix into
// tiles. It then multiplies rows of the left matrix by that panel.
//
// With `Pairs`, both matrices are rounded to bf16, and a float holds two adjacent values along K.

constexpr int64_t kGemmPanelK = 384;
constexpr int64_t kGemmPanelN = 128;
// A transposed left matrix is copied this many rows at a time, so copies use whole cache lines.
constexpr int64_t kCopiedRows = 8 * kTileTokens;
static_assert(kGemmPanelK * kGemmPanelN <= kPanelFloats);

struct Block {
  int64_t batch_index = 0;
  Range rows;
  Range columns;
  Range k_range;
};

inline const float* float_at(const op::StridedMatrix& matrix, int64_t batch_index, int64_t row,
                             int64_t column) {
  return host_address<float>(matrix.region) + matrix.index(batch_index, row, column);
}

/// Distributes one row of the panel over its tiles, and pads the last vector with zeros.
template <typename Stored>
HWY_INLINE void spread_row(const Stored* row, int64_t columns, int64_t k_size, float* line) {
  const auto place = [&](int64_t at) {
    return line + at / kTileColumns * kTileColumns * (k_size - 1) + at;
  };
  if (columns % kLanes != 0)
    hn::Store(hn::Zero(Floats()), Floats(), place(columns / kLanes * kLanes));
  for_each_vector(
      columns, [&](auto d, int64_t at) HWY_ATTR { hn::StoreU(upcast(d, row + at), d, place(at)); });
}

template <typename Stored>
void copy_plain_panel(const Stored* first, int64_t stride, const Block& block, float* panel) {
  constexpr int64_t kRowsAhead = 8;
  const auto row_bytes = static_cast<int64_t>(stride * sizeof(Stored));
  const Range ahead{0, static_cast<int64_t>(block.columns.size() * sizeof(Stored))};
  for (int64_t k = 0; k < block.k_range.size(); ++k) {
    prefetch(first, ahead.shifted((k + kRowsAhead) * row_bytes));
    spread_row(first + k * stride, block.columns.size(), block.k_range.size(),
               panel + k * kTileColumns);
  }
}

void copy_weight_panel(const Weight& weight, const Block& block, float* panel) {
  const int64_t stride = weight.matrix.columns;
  if (!is_quantized(weight.matrix.encoding)) {
    return with_stored(weight, [&](const auto* stored) HWY_ATTR {
      copy_plain_panel(stored + block.k_range.begin * stride + block.columns.begin, stride, block,
                       panel);
    });
  }
  const Planes planes(weight);
  float row[kGemmPanelN];
  for (int64_t k = 0; k < block.k_range.size(); ++k) {
    const int64_t index = block.k_range.begin + k;
    planes.prefetch_codes(index + 8, block.columns);
    dequantize_in_order(planes, index, block.columns, row);
    spread_row(row, block.columns.size(), block.k_range.size(), panel + k * kTileColumns);
  }
}

void copy_panel(const op::Gemm& args, const Block& block, float* panel) {
  if (args.weight) return copy_weight_panel(*args.weight, block, panel);
  const op::StridedMatrix& right = args.right;
  const float* first = float_at(right, block.batch_index, block.k_range.begin, block.columns.begin);
  if (!right.transposed) return copy_plain_panel(first, right.stride, block, panel);
  for (int64_t at = 0; at < block.columns.size(); at += kLanes) {
    decode_rows(
        first + at * right.stride, right.stride, std::min(kLanes, block.columns.size() - at),
        block.k_range.size(),
        panel + at / kTileColumns * kTileColumns * block.k_range.size() + at % kTileColumns);
  }
}

/// Packs `count` lines of `width` floats into half as many lines of bf16 pairs, in place.
void pair_lines(float* lines, int64_t count, int64_t width) {
  const Floats d;
  for (int64_t k = 0; k < count; k += 2) {
    for (int64_t i = 0; i < width; i += kLanes) {
      const Vector second = k + 1 < count ? hn::Load(d, lines + (k + 1) * width + i) : hn::Zero(d);
      store_words(interleave_halves(round_to_bf16(hn::Load(d, lines + k * width + i), second)),
                  lines + k / 2 * width + i);
    }
  }
}

struct Strip {
  const float* left = nullptr;
  int64_t stride = 0;  ///< Floats between rows of `left`. Unused if the left matrix was copied.
  int64_t k_size = 0;
  int64_t out_stride = 0;
  bool accumulate = false;
};

template <int Rows, int Vectors, bool Copied, bool Pairs>
HWY_NOINLINE void multiply_registers(const Strip& strip, const float* right, float* out) {
  const float* left = strip.left;
  const int64_t stride = strip.stride;
  const int64_t k_size = Pairs ? ceil_div(strip.k_size, 2) : strip.k_size;
  std::conditional_t<Pairs, Bf16Tile<Rows, Vectors>, RegisterTile<Rows, Vectors>> tile;
  strip.accumulate ? tile.load(out, strip.out_stride) : tile.clear();
#pragma GCC unroll 4
  for (int64_t k = 0; k < k_size; ++k) {
    tile.add_outer(left + k * (Copied ? kCopiedRows : 1), Copied ? 1 : stride,
                   right + k * kTileColumns);
  }
  tile.store(out, strip.out_stride);
}

template <int Rows, bool Copied, bool Pairs>
void multiply_across(const Strip& strip, const float* panel, int64_t columns, float* out) {
  int64_t at = 0;
  for (; at + kTileColumns <= columns; at += kTileColumns) {
    multiply_registers<Rows, kTileVectors, Copied, Pairs>(strip, panel + at * strip.k_size,
                                                          out + at);
  }
  // A LoRA adapter is only one or two vectors wide.
  const float* last = panel + at * strip.k_size;
  for (; at + kLanes <= columns; at += kLanes, last += kLanes) {
    multiply_registers<Rows, 1, Copied, Pairs>(strip, last, out + at);
  }
  if (at == columns) return;
  float edge[Rows][kLanes];
  multiply_registers<Rows, 1, Copied, Pairs>({strip.left, strip.stride, strip.k_size, kLanes}, last,
                                             edge[0]);
  for (int row = 0; row < Rows; ++row) {
    float* to = out + row * strip.out_stride + at;
    for (int64_t i = 0; i < columns - at; ++i)
      to[i] = strip.accumulate ? to[i] + edge[row][i] : edge[row][i];
  }
}

/// `left` points to the block's first row and first K index.
template <bool Copied, bool Pairs = false>
void multiply_strips(const op::Gemm& args, const Block& block, const float* left,
                     const float* panel) {
  Strip strip{left, args.left.stride, block.k_range.size(), args.out.stride,
              args.accumulate || block.k_range.begin > 0};
  for (int64_t row = block.rows.begin; row < block.rows.end; row += kTileTokens) {
    float* out = host_address<float>(args.out.region) +
                 args.out.index(block.batch_index, row, block.columns.begin);
    strip.left = left + (row - block.rows.begin) * (Copied ? 1 : args.left.stride);
    HWY_ALIGN float pairs[kTileTokens][kGemmPanelK / 2];
    if constexpr (Pairs && !Copied) {
      for (int64_t r = 0; r < std::min<int64_t>(kTileTokens, block.rows.end - row); ++r) {
        const float* from = strip.left + r * args.left.stride;
        prefetch(from, Range{0, strip.k_size}.shifted(kTileTokens * args.left.stride).scaled(4));
        round_row_to_bf16(from, strip.k_size, pairs[r]);
      }
      strip.left = pairs[0];
      strip.stride = std::ssize(pairs[0]);
    }
    prefetch_strip(out, strip.out_stride, block.columns.size(), 1);
    with_constant<kTileTokens>(block.rows.end - row, [&](auto count) HWY_ATTR {
      multiply_across<count(), Copied, Pairs>(strip, panel, block.columns.size(), out);
    });
  }
}

template <bool Pairs>
void multiply_block(const op::Gemm& args, Block block, float* panel) {
  const int64_t k_size = block.k_range.size();
  for (int64_t at = 0; Pairs && at < block.columns.size(); at += kTileColumns) {
    pair_lines(panel + at * k_size, k_size, kTileColumns);
  }
  const op::StridedMatrix& left = args.left;
  const Range rows = block.rows;
  if (!left.transposed) {
    return multiply_strips<false, Pairs>(
        args, block, float_at(left, block.batch_index, rows.begin, block.k_range.begin), panel);
  }
  HWY_ALIGN float copy[kGemmPanelK][kCopiedRows];
  for (int64_t first = rows.begin; first < rows.end; first += kCopiedRows) {
    block.rows = Range{first, first + kCopiedRows}.intersect(rows);
    for (int64_t k = 0; k < block.k_range.size(); ++k) {
      const float* from = float_at(left, block.batch_index, first, block.k_range.begin + k);
      prefetch(from, Range{0, sizeof(copy[0])}.shifted(16 * left.stride * int64_t{sizeof(float)}));
      for_each_vector(block.rows.size(), [&](auto d, int64_t i) HWY_ATTR {
        hn::StoreU(hn::LoadU(d, from + i), d, copy[k] + i);
      });
    }
    if constexpr (Pairs) pair_lines(copy[0], k_size, kCopiedRows);
    multiply_strips<true, Pairs>(args, block, copy[0], panel);
  }
}

void gemm(const op::Gemm& args, const WorkerContext& ctx) {
  auto* panel = reinterpret_cast<float*>(worker_panel(ctx).data());
  const int64_t workers = ctx.worker.count();
  const int64_t panels = ceil_div(args.n, kGemmPanelN);
  // Rows are split only as far as needed to occupy the workers, because each part packs the panel
  // again.
  const int64_t tasks = args.batch * panels;
  const int64_t wanted = tasks >= 8 * workers ? 1 : workers / std::gcd(tasks, workers);
  const int64_t parts = std::min(wanted, ceil_div(args.m, kCopiedRows / 2));
  const int64_t step = k_block_size(args.k, kGemmPanelK, 4);
  for (int64_t task = ctx.claim(); task < tasks * parts; task = ctx.claim()) {
    Block block{task / parts / panels, even_part(args.m, kTileTokens, task % parts, parts),
                even_part(args.n, kTileColumns, task / parts % panels, panels)};
    for (int64_t start = 0; start < args.k; start += step) {
      block.k_range = {start, std::min(start + step, args.k)};
      copy_panel(args, block, panel);
      with_bf16(args.quantize_activations && ctx.extension == Extension::bf16,
                [&](auto pairs) HWY_ATTR { multiply_block<pairs()>(args, block, panel); });
    }
  }
}
