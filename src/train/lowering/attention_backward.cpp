// Lowers the backward passes of attention and of MLA's per-head matmuls.
#include "train/lowering/tape_lowering.h"

namespace shardfit::train {

// The attention probabilities are not saved, but recomputed for one tile of queries at a time. Each
// batched GEMM takes one query head from every GQA group, so that no two batch entries accumulate
// into the same KV head.
void TapeLowering::attention_backward(const node::Attention& kind,
                                      const Tape::TapeNode& tape_node) {
  const LayerState& state = model_.states[kind.state];
  const int64_t head_dim = state.head_dim;
  const int64_t value_dim = state.value_dim();
  const int64_t heads = width(tape_node.output) / value_dim;
  const int64_t group = heads / state.heads;
  const int64_t tokens = rows(tape_node.output);
  const Region scratch = region(tape_node.scratch);
  const int64_t max_scores = state.heads * kAttentionBackwardQueries * tokens;
  const Region sink_terms = scratch.words_from(2 * max_scores);
  const std::vector<ParameterId>& sinks = tape_node.node->parameters;
  const bool has_sinks = !sinks.empty();
  if (has_sinks) enqueue(rowwise::Upcast{{heads}, weight(sinks.front()), 0, buffers_.vector});
  for (size_t input = 1; input < tape_node.gradients.size(); ++input)
    accumulator_for(tape_node.gradients[input]);

  const auto batched_gemm = [&](op::Gemm matmul) {
    matmul.batch = state.heads;
    gemm(matmul);
  };
  const auto backward_tile = [&](Range queries, Range keys, int64_t head_in_group) {
    const auto of_queries = [&](ActivationId activation) {
      const int64_t head_width = width(activation) / heads;
      return op::StridedMatrix{
          region(activation)
              .words_from(queries.begin * width(activation) + head_in_group * head_width),
          width(activation), group * head_width};
    };
    const auto of_keys = [&](ActivationId activation) {
      return op::StridedMatrix{region(activation).words_from(keys.begin * width(activation)),
                               width(activation), head_dim};
    };
    const int64_t query_count = queries.size();
    const int64_t key_count = keys.size();
    const op::StridedMatrix probs{scratch, key_count, query_count * key_count};
    const op::StridedMatrix grad_scores{scratch.words_from(max_scores), key_count,
                                        query_count * key_count};
    batched_gemm({of_queries(tape_node.inputs[0]), of_keys(tape_node.inputs[1]).transpose(), probs,
                  query_count, key_count, head_dim});
    batched_gemm({of_queries(tape_node.output), of_keys(tape_node.inputs.back()).transpose(),
                  grad_scores, query_count, key_count, value_dim});
    enqueue(rowwise::AttentionScoreGradient{
        {state.heads * query_count, key_count},
        probs.region,
        grad_scores.region,
        query_count,
        queries.begin - keys.begin,
        state.window,
        kind.scale,
        kind.soft_cap,
        has_sinks ? buffers_.vector.words_from(head_in_group) : Region(),
        has_sinks ? sink_terms.words_from(queries.begin * heads + head_in_group) : Region(),
        group,
        heads});
    batched_gemm({grad_scores, of_keys(tape_node.inputs[1]),
                  of_queries(tape_node.gradients[0].buffer), query_count, head_dim, key_count});
    batched_gemm({grad_scores.transpose(), of_queries(tape_node.inputs[0]),
                  of_keys(tape_node.gradients[1].buffer), key_count, head_dim, query_count, true});
    batched_gemm({probs.transpose(), of_queries(tape_node.output),
                  of_keys(tape_node.gradients.back().buffer), key_count, value_dim, query_count,
                  true});
  };
  for (const Range& sequence : batch_.sequences) {
    for (int64_t first = sequence.begin; first < sequence.end; first += kAttentionBackwardQueries) {
      const Range queries = sequence.intersect({first, first + kAttentionBackwardQueries});
      const Range keys =
          sequence.intersect({state.window > 0 ? first - state.window + 1 : 0, queries.end});
      for (int64_t head_in_group = 0; head_in_group < group; ++head_in_group)
        backward_tile(queries, keys, head_in_group);
    }
  }
  if (has_sinks) accumulate_vector_gradient(sinks.front(), sink_terms, tokens);
}

void TapeLowering::per_head_matmul_backward(const node::PerHeadMatmul& kind,
                                            const Tape::TapeNode& tape_node) {
  const ParameterId id = tape_node.node->parameters.front();
  const PerHeadRows& params = kind.head_rows;
  const int64_t tokens = rows(tape_node.output);
  if (const Tape::Gradient& grad_input = tape_node.gradients.back();
      grad_input.buffer != Tape::kNone) {
    enqueue(op::PerHeadMatmul{operand(tape_node.output),
                              weight(id),
                              {params.period, params.rows, !params.transposed},
                              operand(grad_input.buffer),
                              grad_input.accumulates});
  }
  if (!parameter(id).requires_grad) return;

  const ActivationId along_rows = params.transposed ? tape_node.inputs.back() : tape_node.output;
  const ActivationId along_columns = params.transposed ? tape_node.output : tape_node.inputs.back();
  const int64_t columns = parameter(id).matrix.columns;
  const int64_t heads = width(along_columns) / columns;
  // Heads that share their weight rows count as more tokens.
  const int64_t batch_count = params.period > 0 ? heads : 1;
  const int64_t count = params.rows.size();
  gemm({.left = op::StridedMatrix{region(along_rows), batch_count * count, count}.transpose(),
        .right = {region(along_columns), batch_count * columns, columns},
        .out = {gradient_of(id, 0).words_from(params.rows.begin * columns), columns,
                params.period * columns},
        .m = count,
        .n = columns,
        .k = tokens * heads / batch_count,
        .accumulate = true,
        .batch = batch_count});
}

}  // namespace shardfit::train
