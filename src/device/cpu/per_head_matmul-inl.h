// Matmuls in which each head has its own rows of a weight (MLA). A head has few rows, so one worker
// takes a whole head and keeps its dequantized weights (the panel) on the stack.

constexpr int64_t kHeadPanelK = 128;
static_assert(kHeadPanelK <= kGemmPanelN && kMaxTileRows <= kGemmPanelN);

/// Like `decode_panel`, but undoes any act-order permutation.
void decode_panel_in_order(const Weight& weight, Range rows, Range k_range, float* panel) {
  if (!weight.matrix.scaling.act_order) return decode_panel(weight, rows, k_range, panel);
  float piece[kLanes][kHeadPanelK];
  for (int64_t at = 0; at < rows.size(); at += kLanes) {
    const int64_t present = std::min(kLanes, rows.size() - at);
    for (int64_t i = 0; i < present; ++i) {
      dequantize_in_order(Planes(weight), rows.begin + at + i, k_range, piece[i]);
    }
    decode_rows(piece[0], kHeadPanelK, present, k_range.size(),
                panel + at / kTileColumns * kTileColumns * k_range.size() + at % kTileColumns);
  }
}

void per_head_matmul(const op::PerHeadMatmul& matmul, const WorkerContext& ctx) {
  const int64_t tokens = ctx.call.rows(matmul.out);
  if (tokens == 0) return;
  const op::Gemm sides{.left = {matmul.in.region, matmul.in.width, matmul.inputs()},
                       .out = {matmul.out.region, matmul.out.width, matmul.outputs()},
                       .accumulate = matmul.accumulate};
  HWY_ALIGN float panel[kHeadPanelK * kMaxTileRows];
  for (int64_t head = ctx.claim(); head < matmul.heads(); head = ctx.claim()) {
    const int64_t first_row = matmul.head_rows.of(head).begin;
    for (int64_t column = 0; column < matmul.outputs(); column += kMaxTileRows) {
      for (int64_t k = 0; k < matmul.inputs(); k += kHeadPanelK) {
        const Block block{head,
                          {0, tokens},
                          {column, std::min(column + kMaxTileRows, matmul.outputs())},
                          {k, std::min(k + kHeadPanelK, matmul.inputs())}};
        if (matmul.head_rows.transposed) {
          copy_weight_panel(matmul.weight,
                            {.columns = block.columns, .k_range = block.k_range.shifted(first_row)},
                            panel);
        } else {
          decode_panel_in_order(matmul.weight, block.columns.shifted(first_row), block.k_range,
                                panel);
        }
        multiply_strips<false>(sides, block, float_at(sides.left, head, 0, k), panel);
      }
    }
  }
}
