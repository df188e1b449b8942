#include "calibrate/experts.h"

namespace shardfit {
namespace {

constexpr int64_t kExpertTokensAtOnce = 64;

struct Routed {
  int64_t token = 0;
  float weight = 0;
};

std::vector<std::vector<Routed>> tokens_by_expert(const Spool& choices, int64_t experts) {
  std::vector<std::vector<Routed>> routed(experts);
  std::vector<float> row(choices.width());
  for (int64_t token = 0; token < choices.tokens(); ++token) {
    choices.read(token, row);
    for (size_t i = 0; i < row.size(); i += 2)
      routed.at(static_cast<size_t>(row[i])).push_back({token, row[i + 1]});
  }
  return routed;
}

/// Computes the input of one expert's down projection from its current gate and up weights.
class FirstHalf {
 public:
  FirstHalf(const node::MoeFfn& kind, int64_t expert, BlockWeights& weights, const Crew& crew)
      : gating_(kind.gating), crew_(crew) {
    for (const auto& projection : std::span(kind.projections).first(kind.projections.size() - 1)) {
      parts_.push_back(
          {weights.current(projection.weight, expert),
           projection.bias ? weights.current(*projection.bias, expert) : std::vector<float>()});
    }
  }

  std::vector<float> apply(std::span<const float> inputs, int64_t hidden, int64_t ffn) const {
    const int64_t tokens = std::ssize(inputs) / hidden;
    std::vector<std::vector<float>> products(parts_.size());
    crew_.for_each(std::ssize(parts_), [&](int64_t index) {
      const Part& part = parts_[index];
      const int64_t width = std::ssize(part.weight) / hidden;
      std::vector<float>& product = products[index];
      product.resize(tokens * width);
      for (int64_t token = 0; token < tokens; ++token)
        std::ranges::copy(part.bias, &product[token * width]);
      blas::add_row_products({tokens, width, hidden}, 1, {inputs.data(), hidden},
                             {part.weight.data(), hidden}, {product.data(), width});
    });
    std::vector<float> gated(tokens * ffn);
    crew_.rig.kernels->gate(gating_, products.front().data(),
                            parts_.size() == 1 ? nullptr : products.back().data(), gated.data(),
                            tokens * ffn);
    return gated;
  }

 private:
  struct Part {
    std::vector<float> weight;
    std::vector<float> bias;
  };

  GluParams gating_;
  const Crew& crew_;
  std::vector<Part> parts_;
};

/// Feeds `transform(rows)` to `observer` for the routed tokens, one chunk at a time.
template <typename Change>
void observe(std::span<const Routed> routed, const Spool& inputs, Observer& observer,
             const Change& change) {
  for_each_fragment(routed.size(), kExpertTokensAtOnce, [&](uint64_t first, uint64_t count) {
    std::vector<float> rows(count * inputs.width());
    std::vector<float> weights(count);
    for (size_t i = 0; i < count; ++i) {
      weights[i] = routed[first + i].weight;
      inputs.read(routed[first + i].token,
                  std::span(rows).subspan(i * inputs.width(), inputs.width()));
    }
    observer.add(change(std::move(rows)), weights);
  });
}

}  // namespace

void treat_experts(const Graph& model, const Node& step, const Spools& spools,
                   BlockWeights& weights, Treater& treater, const Crew& crew) {
  const auto& kind = std::get<node::MoeFfn>(step.kind);
  const Node* const layers[] = {&step};
  std::vector<ParameterId> first_half = matrices_of(layers);
  const ParameterId down[] = {first_half.back()};
  first_half.pop_back();
  const Spool& inputs = spools.at(step.inputs[0]);
  const int64_t ffn = model.parameters[down[0]].matrix.columns;
  const auto routed =
      tokens_by_expert(spools.at(step.inputs[1]), model.parameters[down[0]].count());

  const auto wants_hessian = [&](std::span<const ParameterId> ids) {
    bool wants = false;
    for (int64_t expert = 0; expert < std::ssize(routed); ++expert) {
      wants |= Treater::wants_hessian(weights.slabs_of(ids, expert));
    }
    return wants;
  };
  const auto treat_all = [&](std::span<const ParameterId> ids, int64_t width, const auto& feed) {
    Observer observer(width, wants_hessian(ids), crew);
    float largest = 0;
    for (int64_t expert = 0; expert < std::ssize(routed); ++expert) {
      feed(expert, observer);
      const std::vector<Slab*> slabs = weights.slabs_of(ids, expert);
      Statistics seen = observer.finish(slabs.front()->name);
      treater.treat(slabs, seen, {});
      largest = std::max(largest, std::ranges::max(seen.largest));
    }
    // An expert that received no tokens takes the largest input range of the other experts.
    for (int64_t expert = 0; expert < std::ssize(routed); ++expert) {
      for (Slab* slab : weights.slabs_of(ids, expert)) {
        if (slab->largest_input == 0) slab->largest_input = largest;
      }
    }
  };
  treat_all(first_half, inputs.width(), [&](int64_t expert, Observer& observer) {
    observe(routed[expert], inputs, observer, [](std::vector<float> rows) { return rows; });
  });
  treat_all(down, ffn, [&](int64_t expert, Observer& observer) {
    const FirstHalf half(kind, expert, weights, crew);
    observe(routed[expert], inputs, observer,
            [&](const std::vector<float>& rows) { return half.apply(rows, inputs.width(), ffn); });
  });
}

}  // namespace shardfit
