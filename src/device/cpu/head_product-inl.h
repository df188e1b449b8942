// Matmuls in which each head has its own rows of a weight (MLA). A head has few rows, so one worker
// takes a whole head and keeps its panel on the stack.

constexpr int64_t kHeadDepth = 128;
static_assert(kHeadDepth <= kMultiplyColumns && kMaxTileRows <= kMultiplyColumns);

/// Like `decode_panel`, but undoes any act-order permutation.
void decode_panel_in_order(const Weight& weight, Range rows, Range depth, float* panel) {
  if (!weight.matrix.scaling.act_order) return decode_panel(weight, rows, depth, panel);
  float piece[kLanes][kHeadDepth];
  for (int64_t at = 0; at < rows.size(); at += kLanes) {
    const int64_t present = std::min(kLanes, rows.size() - at);
    for (int64_t i = 0; i < present; ++i) {
      dequantize_reordered(Planes(weight), rows.begin + at + i, depth, piece[i]);
    }
    decode_rows(piece[0], kHeadDepth, present, depth.size(),
                panel + at / kTileColumns * kTileColumns * depth.size() + at % kTileColumns);
  }
}

void multiply_heads(const op::HeadProduct& product, const Team& team) {
  const int64_t tokens = team.call.rows(product.out);
  if (tokens == 0) return;
  const op::Multiply sides{.left = {product.in.region, product.in.width, product.inputs()},
                           .out = {product.out.region, product.out.width, product.outputs()},
                           .adds = product.adds};
  HWY_ALIGN float panel[kHeadDepth * kMaxTileRows];
  for (int64_t head = team.claim(); head < product.heads(); head = team.claim()) {
    const int64_t first_row = product.form.of(head).begin;
    for (int64_t column = 0; column < product.outputs(); column += kMaxTileRows) {
      for (int64_t k = 0; k < product.inputs(); k += kHeadDepth) {
        const Block block{head,
                          {0, tokens},
                          {column, std::min(column + kMaxTileRows, product.outputs())},
                          {k, std::min(k + kHeadDepth, product.inputs())}};
        if (product.form.transposed) {
          copy_weight_panel(product.weight,
                            {.columns = block.columns, .depth = block.depth.shifted(first_row)},
                            panel);
        } else {
          decode_panel_in_order(product.weight, block.columns.shifted(first_row), block.depth,
                                panel);
        }
        multiply_strips<false>(sides, block, float_at(sides.left, head, 0, k), panel);
      }
    }
  }
}
