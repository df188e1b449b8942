#include "train/moves.h"

namespace shardfit::train {

// The weights of attention are not kept, but computed again for a few queries at a time. Each
// product takes one query head of every group, so that no two of its batch add to one KV head.
void Mover::attention_gradient(const step::Attention& kind, const Tape::Move& move) {
  const KvState& state = model_.states[kind.state];
  const int64_t head_dim = state.head_dim;
  const int64_t query_width = width(move.output);
  const int64_t heads = query_width / head_dim;
  const int64_t group = heads / state.heads;
  const int64_t tokens = rows(move.output);
  const Region scratch = region(move.scratch);
  const int64_t most_scores = state.heads * kGradientQueries * tokens;
  const Region sink_terms = scratch.words_from(2 * most_scores);
  const std::optional<Weight> sinks = weight_if_any(*move.step, 0);
  if (sinks) issue(rule::Widen{{heads}, *sinks, 0, aids_.vector});
  for (const int input : {1, 2}) sum_for(move.gradients[input]);

  const auto multiply = [&](op::Multiply product) {
    product.batch = state.heads;
    product.may_round = site_.sizing().may_round;
    issue(product);
  };
  const auto differentiate = [&](Range queries, Range keys, int64_t member) {
    const auto of_queries = [&](ValueId value) {
      return op::Strided{region(value).words_from(queries.begin * query_width + member * head_dim),
                         query_width, group * head_dim};
    };
    const auto of_keys = [&](ValueId value) {
      return op::Strided{region(value).words_from(keys.begin * width(value)), width(value),
                         head_dim};
    };
    const int64_t asking = queries.size();
    const int64_t seen = keys.size();
    const op::Strided weights{scratch, seen, asking * seen};
    const op::Strided gradients{scratch.words_from(most_scores), seen, asking * seen};
    multiply({of_queries(move.inputs[0]), of_keys(move.inputs[1]).turned(), weights, asking, seen,
              head_dim});
    multiply({of_queries(move.output), of_keys(move.inputs[2]).turned(), gradients, asking, seen,
              head_dim});
    issue(rule::ScoreGradient{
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
    multiply({gradients, of_keys(move.inputs[1]), of_queries(move.gradients[0].value), asking,
              head_dim, seen});
    multiply({gradients.turned(), of_queries(move.inputs[0]), of_keys(move.gradients[1].value),
              seen, head_dim, asking, true});
    multiply({weights.turned(), of_queries(move.output), of_keys(move.gradients[2].value), seen,
              head_dim, asking, true});
  };
  for (const Range& sequence : batch_.sequences) {
    for (int64_t first = sequence.begin; first < sequence.end; first += kGradientQueries) {
      const Range queries = sequence.within({first, first + kGradientQueries});
      const Range keys =
          sequence.within({state.window > 0 ? first - state.window + 1 : 0, queries.end});
      for (int64_t member = 0; member < group; ++member) differentiate(queries, keys, member);
    }
  }
  if (sinks) add_rows_to(move.step->parameters.front(), sink_terms, tokens);
}

}  // namespace shardfit::train
