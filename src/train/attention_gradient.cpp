// Lowers the backward passes of attention and of MLA's per-head matmuls.
#include "train/moves.h"

namespace shardfit::train {

// The attention probabilities are not saved, but recomputed for one tile of queries at a time. Each
// batched GEMM takes one query head from every GQA group, so that no two batch entries accumulate
// into the same KV head.
void Mover::attention_gradient(const node::Attention& kind, const Tape::TapeNode& move) {
  const LayerState& state = model_.states[kind.state];
  const int64_t head_dim = state.head_dim;
  const int64_t value_dim = state.value_dim();
  const int64_t heads = width(move.output) / value_dim;
  const int64_t group = heads / state.heads;
  const int64_t tokens = rows(move.output);
  const Region scratch = region(move.scratch);
  const int64_t most_scores = state.heads * kAttentionBackwardQueries * tokens;
  const Region sink_terms = scratch.words_from(2 * most_scores);
  const std::optional<Weight> sinks = weight_if_any(*move.node, 0);
  if (sinks) issue(rowwise::Upcast{{heads}, *sinks, 0, aids_.vector});
  for (size_t input = 1; input < move.gradients.size(); ++input) sum_for(move.gradients[input]);

  const auto multiply = [&](op::Gemm product) {
    product.batch = state.heads;
    product.quantize_activations = site_.sizing().quantize_activations;
    issue(product);
  };
  const auto differentiate = [&](Range queries, Range keys, int64_t member) {
    const auto of_queries = [&](ActivationId value) {
      const int64_t each = width(value) / heads;
      return op::StridedMatrix{
          region(value).words_from(queries.begin * width(value) + member * each), width(value),
          group * each};
    };
    const auto of_keys = [&](ActivationId value) {
      return op::StridedMatrix{region(value).words_from(keys.begin * width(value)), width(value),
                               head_dim};
    };
    const int64_t asking = queries.size();
    const int64_t seen = keys.size();
    const op::StridedMatrix weights{scratch, seen, asking * seen};
    const op::StridedMatrix gradients{scratch.words_from(most_scores), seen, asking * seen};
    multiply({of_queries(move.inputs[0]), of_keys(move.inputs[1]).transpose(), weights, asking,
              seen, head_dim});
    multiply({of_queries(move.output), of_keys(move.inputs.back()).transpose(), gradients, asking,
              seen, value_dim});
    issue(rowwise::AttentionScoreGradient{
        {state.heads * asking, seen},
        weights.region,
        gradients.region,
        asking,
        queries.begin - keys.begin,
        state.window,
        kind.scale,
        kind.soft_cap,
        sinks ? aids_.vector.words_from(member) : Region(),
        sinks ? sink_terms.words_from(queries.begin * heads + member) : Region(),
        group,
        heads});
    multiply({gradients, of_keys(move.inputs[1]), of_queries(move.gradients[0].buffer), asking,
              head_dim, seen});
    multiply({gradients.transpose(), of_queries(move.inputs[0]), of_keys(move.gradients[1].buffer),
              seen, head_dim, asking, true});
    multiply({weights.transpose(), of_queries(move.output), of_keys(move.gradients.back().buffer),
              seen, value_dim, asking, true});
  };
  for (const Range& sequence : batch_.sequences) {
    for (int64_t first = sequence.begin; first < sequence.end; first += kAttentionBackwardQueries) {
      const Range queries = sequence.intersect({first, first + kAttentionBackwardQueries});
      const Range keys =
          sequence.intersect({state.window > 0 ? first - state.window + 1 : 0, queries.end});
      for (int64_t member = 0; member < group; ++member) differentiate(queries, keys, member);
    }
  }
  if (sinks) add_rows_to(move.node->parameters.front(), sink_terms, tokens);
}

void Mover::head_product_gradient(const node::PerHeadMatmul& kind, const Tape::TapeNode& move) {
  const ParameterId id = move.node->parameters.front();
  const PerHeadRows& form = kind.head_rows;
  const int64_t tokens = rows(move.output);
  if (const Tape::Gradient& wanted = move.gradients.back(); wanted.buffer != Tape::kNone) {
    site_.issue(device_,
                op::PerHeadMatmul{operand(move.output),
                                  weight(id),
                                  {form.period, form.rows, !form.transposed},
                                  operand(wanted.buffer),
                                  wanted.accumulates},
                tokens);
  }
  if (!parameter(id).requires_grad) return;

  const ActivationId along_rows = form.transposed ? move.inputs.back() : move.output;
  const ActivationId along_columns = form.transposed ? move.output : move.inputs.back();
  const int64_t columns = parameter(id).matrix.columns;
  const int64_t heads = width(along_columns) / columns;
  const int64_t apart =
      form.period > 0 ? heads : 1;  // Heads that share their weight rows count as more tokens.
  const int64_t count = form.rows.size();
  issue(op::Gemm{.left = op::StridedMatrix{region(along_rows), apart * count, count}.transpose(),
                 .right = {region(along_columns), apart * columns, columns},
                 .out = {gradient_of(id, 0).words_from(form.rows.begin * columns), columns,
                         form.period * columns},
                 .m = count,
                 .n = columns,
                 .k = tokens * heads / apart,
                 .accumulate = true,
                 .batch = apart,
                 .quantize_activations = site_.sizing().quantize_activations});
}

}  // namespace shardfit::train
