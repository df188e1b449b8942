// The GEMM used in training. A worker packs a panel of the right matrix into tiles, as the linear
// op does for many tokens, and multiplies rows of the left matrix by that panel.

constexpr int64_t kMultiplyDepth = 384;
constexpr int64_t kMultiplyColumns = 128;
// A transposed left matrix is copied this many rows at a time, which makes whole cache lines.
constexpr int64_t kCopiedRows = 8 * kTileTokens;
static_assert(kMultiplyDepth * kMultiplyColumns <= kPanelFloats);

/// A block of one matmul in the batch.
struct Block {
  int64_t item = 0;
  Range rows;
  Range columns;
  Range depth;
};

inline const float* float_at(const op::Strided& matrix, int64_t item, int64_t row, int64_t column) {
  return host_address<float>(matrix.region) + matrix.index(item, row, column);
}

/// Distributes one row of the panel over its tiles, and pads the last vector with zeros.
template <typename Stored>
HWY_INLINE void spread_row(const Stored* row, int64_t columns, int64_t depth, float* line) {
  const auto place = [&](int64_t at) {
    return line + at / kTileColumns * kTileColumns * (depth - 1) + at;
  };
  if (columns % kLanes != 0)
    hn::Store(hn::Zero(Floats()), Floats(), place(columns / kLanes * kLanes));
  for_each_vector(
      columns, [&](auto d, int64_t at) HWY_ATTR { hn::StoreU(widen(d, row + at), d, place(at)); });
}

template <typename Stored>
void copy_plain_panel(const Stored* first, int64_t stride, const Block& block, float* panel) {
  constexpr int64_t kRowsAhead = 8;
  const auto row_bytes = static_cast<int64_t>(stride * sizeof(Stored));
  const Range ahead{0, static_cast<int64_t>(block.columns.size() * sizeof(Stored))};
  for (int64_t k = 0; k < block.depth.size(); ++k) {
    prefetch(first, ahead.shifted((k + kRowsAhead) * row_bytes));
    spread_row(first + k * stride, block.columns.size(), block.depth.size(),
               panel + k * kTileColumns);
  }
}

/// Dequantizes some columns of an act-order weight. They may be stored anywhere in the row, so the
/// whole row is decoded.
void dequantize_reordered(const Planes& planes, int64_t row, Range columns, float* out) {
  float piece[kMultiplyColumns];
  for (int64_t first = 0; first < planes.matrix.columns; first += kMultiplyColumns) {
    const Range stored{first, std::min(first + kMultiplyColumns, planes.matrix.columns)};
    dequantize(planes, row, stored, piece);
    for (int64_t i = 0; i < stored.size(); ++i) {
      const int64_t column = planes.order[first + i];
      if (columns.contains(column)) out[column - columns.begin] = piece[i];
    }
  }
}

void copy_weight_panel(const Weight& weight, const Block& block, float* panel) {
  const int64_t stride = weight.matrix.columns;
  if (!is_quantized(weight.matrix.encoding)) {
    return with_stored(weight, [&](const auto* stored) HWY_ATTR {
      copy_plain_panel(stored + block.depth.begin * stride + block.columns.begin, stride, block,
                       panel);
    });
  }
  const Planes planes(weight);
  float row[kMultiplyColumns];
  for (int64_t k = 0; k < block.depth.size(); ++k) {
    const int64_t index = block.depth.begin + k;
    planes.prefetch_codes(index + 8, block.columns);
    planes.order == nullptr ? dequantize(planes, index, block.columns, row)
                            : dequantize_reordered(planes, index, block.columns, row);
    spread_row(row, block.columns.size(), block.depth.size(), panel + k * kTileColumns);
  }
}

void copy_panel(const op::Multiply& product, const Block& block, float* panel) {
  if (product.weight) return copy_weight_panel(*product.weight, block, panel);
  const op::Strided& right = product.right;
  const float* first = float_at(right, block.item, block.depth.begin, block.columns.begin);
  if (!right.transposed) return copy_plain_panel(first, right.stride, block, panel);
  for (int64_t at = 0; at < block.columns.size(); at += kLanes) {
    decode_rows(first + at * right.stride, right.stride,
                std::min(kLanes, block.columns.size() - at), block.depth.size(),
                panel + at / kTileColumns * kTileColumns * block.depth.size() + at % kTileColumns);
  }
}

struct Strip {
  const float* left = nullptr;
  int64_t stride = 0;  ///< Floats between rows of `left`. Unused if the left matrix was copied.
  int64_t depth = 0;
  int64_t out_stride = 0;
  bool adds = false;
};

template <int Rows, int Vectors, bool Copied>
HWY_NOINLINE void multiply_registers(const Strip& strip, const float* right, float* out) {
  const float* left = strip.left;
  const int64_t stride = strip.stride;
  const int64_t depth = strip.depth;
  RegisterTile<Rows, Vectors> tile;
  strip.adds ? tile.load(out, strip.out_stride) : tile.clear();
#pragma GCC unroll 4
  for (int64_t k = 0; k < depth; ++k) {
    tile.add_outer(left + k * (Copied ? kCopiedRows : 1), Copied ? 1 : stride,
                   right + k * kTileColumns);
  }
  tile.store(out, strip.out_stride);
}

template <int Rows, bool Copied>
void multiply_across(const Strip& strip, const float* panel, int64_t columns, float* out) {
  int64_t at = 0;
  for (; at + kTileColumns <= columns; at += kTileColumns) {
    multiply_registers<Rows, kTileVectors, Copied>(strip, panel + at * strip.depth, out + at);
  }
  // A LoRA adapter is only one or two vectors wide.
  const float* last = panel + at * strip.depth;
  for (; at + kLanes <= columns; at += kLanes, last += kLanes) {
    multiply_registers<Rows, 1, Copied>(strip, last, out + at);
  }
  if (at == columns) return;
  float edge[Rows][kLanes];
  multiply_registers<Rows, 1, Copied>({strip.left, strip.stride, strip.depth, kLanes}, last,
                                      edge[0]);
  for (int row = 0; row < Rows; ++row) {
    float* to = out + row * strip.out_stride + at;
    for (int64_t i = 0; i < columns - at; ++i)
      to[i] = strip.adds ? to[i] + edge[row][i] : edge[row][i];
  }
}

/// `left` points to the block's first row and first K index.
template <bool Copied>
void multiply_strips(const op::Multiply& product, const Block& block, const float* left,
                     const float* panel) {
  Strip strip{left, product.left.stride, block.depth.size(), product.out.stride,
              product.adds || block.depth.begin > 0};
  for (int64_t row = block.rows.begin; row < block.rows.end; row += kTileTokens) {
    float* out = host_address<float>(product.out.region) +
                 product.out.index(block.item, row, block.columns.begin);
    strip.left = left + (row - block.rows.begin) * (Copied ? 1 : strip.stride);
    prefetch_strip(out, strip.out_stride, block.columns.size(), 1);
    with_constant<kTileTokens>(block.rows.end - row, [&](auto count) HWY_ATTR {
      multiply_across<count(), Copied>(strip, panel, block.columns.size(), out);
    });
  }
}

void multiply_block(const op::Multiply& product, Block block, const float* panel) {
  const op::Strided& left = product.left;
  const Range rows = block.rows;
  if (!left.transposed) {
    return multiply_strips<false>(product, block,
                                  float_at(left, block.item, rows.begin, block.depth.begin), panel);
  }
  HWY_ALIGN float copy[kMultiplyDepth][kCopiedRows];
  for (int64_t first = rows.begin; first < rows.end; first += kCopiedRows) {
    block.rows = Range{first, first + kCopiedRows}.intersect(rows);
    for (int64_t k = 0; k < block.depth.size(); ++k) {
      const float* from = float_at(left, block.item, first, block.depth.begin + k);
      prefetch(from, Range{0, sizeof(copy[0])}.shifted(16 * left.stride * int64_t{sizeof(float)}));
      for_each_vector(block.rows.size(), [&](auto d, int64_t i) HWY_ATTR {
        hn::StoreU(hn::LoadU(d, from + i), d, copy[k] + i);
      });
    }
    multiply_strips<true>(product, block, copy[0], panel);
  }
}

void multiply(const op::Multiply& product, const Team& team) {
  auto* panel = reinterpret_cast<float*>(my_panel(team).data());
  const int64_t workers = team.worker.count();
  const int64_t panels = ceil_div(product.columns, kMultiplyColumns);
  // Rows are split only as far as needed to occupy the workers, because each part packs the panel
  // again.
  const int64_t tasks = product.batch * panels;
  const int64_t wanted = tasks >= 8 * workers ? 1 : workers / std::gcd(tasks, workers);
  const int64_t parts = std::min(wanted, ceil_div(product.rows, kCopiedRows / 2));
  const int64_t step = depth_step(product.depth, kMultiplyDepth, 4);
  for (int64_t task = team.claim(); task < tasks * parts; task = team.claim()) {
    Block block{task / parts / panels, even_part(product.rows, kTileTokens, task % parts, parts),
                even_part(product.columns, kTileColumns, task / parts % panels, panels)};
    for (int64_t start = 0; start < product.depth; start += step) {
      block.depth = {start, std::min(start + step, product.depth)};
      copy_panel(product, block, panel);
      multiply_block(product, block, panel);
    }
  }
}
