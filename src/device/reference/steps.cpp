#include "device/reference/steps.h"

#include <algorithm>
#include <cmath>
#include <numbers>
#include <numeric>
#include <vector>

#include "device/host_experts.h"
#include "device/host_rounding.h"

namespace shardfit::reference {
namespace {

double dot(const float* a, const float* b, int64_t count) {
  double sum = 0;
  for (int64_t i = 0; i < count; ++i) sum += double{a[i]} * b[i];
  return sum;
}

double gelu(double x) {
  return x / 2 * (1 + std::tanh(std::sqrt(2 / std::numbers::pi) * (x + 0.044715 * x * x * x)));
}

double capped(double x, double cap) {
  return cap * std::tanh(x / cap);
}

float combined(Epilogue epilogue, double other, double value) {
  if (epilogue == Epilogue::silu_gate) return gated({}, other, value);
  return static_cast<float>(epilogue == Epilogue::add ? other + value : gelu(other) * value);
}

void apply(const op::Embed& embed, const HostCall& call) {
  for (int64_t row = 0; row < call.rows(embed.out); ++row) {
    const int64_t entry = call.table_row(embed, row);
    std::ranges::transform(
        entry < 0 ? std::vector<float>(embed.out.width) : decoded_row(embed.table, entry),
        host_row(embed.out, row), [&](float x) { return x * embed.scale; });
  }
}

void apply(const op::Norm& norm, const HostCall& call) {
  const int64_t run = norm.weight.matrix.columns;
  const std::vector<float> weight = decoded_row(norm.weight, 0);
  const auto bias = norm.bias ? decoded_row(*norm.bias, 0) : std::vector<float>(run);
  const auto count = static_cast<double>(run);
  for (int64_t start = 0; start < call.rows(norm.out) * norm.out.width; start += run) {
    const float* in = host_row(norm.in, 0) + start;
    const double mean = norm.form.is_layer_norm ? std::accumulate(in, in + run, 0.0) / count : 0;
    double squares = 0;
    for (int64_t i = 0; i < run; ++i) squares += (in[i] - mean) * (in[i] - mean);
    const double rms = std::sqrt(squares / count + norm.form.epsilon);
    for (int64_t i = 0; i < run; ++i) {
      const double factor = weight[i] + (norm.form.unit_offset ? 1.0 : 0.0);
      host_row(norm.out, 0)[start + i] =
          static_cast<float>((in[i] - mean) / rms * factor + bias[i]);
    }
  }
}

void apply(const op::Linear& linear, const HostCall& call) {
  const Matrix& matrix = linear.weight.matrix;
  const auto bias = linear.bias ? decoded_row(*linear.bias, 0) : std::vector<float>(matrix.rows);
  for (int64_t weight_row = 0; weight_row < matrix.rows; ++weight_row) {
    const std::vector<float> weights = decoded_row(linear.weight, weight_row);
    const int64_t column = linear.first_column + weight_row;
    for (int64_t row = 0; row < call.rows(linear.out); ++row) {
      const float* in = host_row(linear.in, call.launch.first_input_row(linear) + row);
      const double product = dot(in, weights.data(), matrix.columns) + bias[weight_row];
      host_row(linear.out, row)[column] =
          linear.epilogue == Epilogue::none
              ? static_cast<float>(product)
              : combined(linear.epilogue, host_row(linear.other, row)[column], product);
    }
  }
}

void apply(const op::Round& round, const HostCall& call) {
  for (int64_t at = 0; at < call.rows(round.out) * round.out.width;) {
    const Range scope = scope_of(round, call, at);
    const float* in = host_row(round.in, 0);
    const auto [least, most] = std::minmax_element(in + scope.begin, in + scope.end);
    const FakeQuantGrid grid = grid_of(round, *least, *most);
    for (; at < scope.end; ++at) host_row(round.out, 0)[at] = grid.nearest(in[at]);
  }
}

void apply(const op::Rope& rope, const HostCall& call) {
  const int64_t half = rope.rotated / 2;
  for (int64_t row = 0; row < call.rows(rope.out); ++row) {
    const float* cosines = host_angles(rope, row);
    const float* sines = cosines + half;
    for (int64_t head = 0; head < rope.out.width; head += rope.head_dim) {
      const float* in = host_row(rope.in, row) + head;
      float* out = host_row(rope.out, row) + head;
      std::copy_n(in, rope.head_dim, out);
      for (int64_t i = 0; i < half; ++i) {
        out[i] = in[i] * cosines[i] - in[half + i] * sines[i];
        out[half + i] = in[half + i] * cosines[i] + in[i] * sines[i];
      }
    }
  }
}

void attend(const op::Attention& attention, const HostCall& call, int64_t row, int64_t head) {
  const int64_t head_dim = attention.layout.head_dim;
  const int64_t group = attention.queries.width / attention.keys.width;
  const TokenRecord& token = call.token(row);
  const int64_t first = attention.first_visible(token.position);

  std::vector<double> scores;
  std::vector<float> key(head_dim);
  const int64_t value_dim = attention.layout.value_dim();
  std::vector<float> values((token.position + 1 - first) * value_dim);
  for (int64_t position = first; position <= token.position; ++position) {
    load_kv(attention.layout, call.cached_head(attention, token, position, head / group),
            position % kPageTokens, key.data(), &values[scores.size() * value_dim]);
    const double score = attention.scale * dot(host_row(attention.queries, row) + head * head_dim,
                                               key.data(), head_dim);
    scores.push_back(attention.soft_cap == 0 ? score : capped(score, attention.soft_cap));
  }
  if (attention.sinks) {
    scores.push_back(host_value(*attention.sinks, head));
    values.resize(values.size() + value_dim);
  }
  const double largest = *std::ranges::max_element(scores);
  for (double& score : scores) score = std::exp(score - largest);
  const double total = std::reduce(scores.begin(), scores.end());
  for (int64_t i = 0; i < value_dim; ++i) {
    double sum = 0;
    for (size_t seen = 0; seen < scores.size(); ++seen)
      sum += scores[seen] * values[seen * value_dim + i];
    host_row(attention.out, row)[head * value_dim + i] = static_cast<float>(sum / total);
  }
}

void apply(const op::Attention& attention, const HostCall& call) {
  const int64_t head_dim = attention.layout.head_dim;
  for (int64_t row = 0; row < call.launch.tokens; ++row) {
    const TokenRecord& token = call.token(row);
    for (int64_t head = 0; head < attention.layout.heads; ++head) {
      store_kv(attention.layout, call.cached_head(attention, token, token.position, head),
               token.position % kPageTokens, host_row(attention.keys, row) + head * head_dim,
               host_row(attention.values, row) + head * head_dim);
    }
    for (int64_t head = 0; head < attention.queries.width / head_dim; ++head) {
      attend(attention, call, row, head);
    }
  }
}

void apply(const op::HeadProduct& product, const HostCall& call) {
  const bool transposed = product.form.transposed;
  for (int64_t head = 0; head < product.heads(); ++head) {
    std::vector<std::vector<float>> weights;
    for (int64_t i = 0; i < product.form.rows.size(); ++i) {
      weights.push_back(decoded_row(product.weight, product.form.of(head).begin + i));
    }
    for (int64_t row = 0; row < call.rows(product.out); ++row) {
      const float* in = host_row(product.in, row) + head * product.inputs();
      float* out = host_row(product.out, row) + head * product.outputs();
      for (int64_t i = 0; i < product.outputs(); ++i) {
        double sum = product.adds ? out[i] : 0;
        for (int64_t k = 0; k < product.inputs(); ++k) {
          sum += double{in[k]} * (transposed ? weights[k][i] : weights[i][k]);
        }
        out[i] = static_cast<float>(sum);
      }
    }
  }
}

void apply(const op::Convolve& convolution, const HostCall& call) {
  convolve(convolution, call);
}

void apply(const op::Delta& delta, const HostCall& call) {
  recur(delta, call);
}

void apply(const op::EachRow& each, const HostCall& call) {
  follow(each.for_all(call.rows(each.out)));
}

void apply(const op::Activate& activate, const HostCall& call) {
  const UnaryOp& activation = activate.activation;
  for (int64_t i = 0; i < call.rows(activate.out) * activate.out.width; ++i) {
    const double x = host_row(activate.in, 0)[i];
    host_row(activate.out, 0)[i] = static_cast<float>(
        activation.kind == UnaryOp::Kind::gelu    ? gelu(x)
        : activation.kind == UnaryOp::Kind::scale ? activation.factor * x
                                                  : capped(x, activation.factor));
  }
}

void apply(const op::Route& route, const HostCall& call) {
  const int64_t chosen = route.routing.top_k;
  std::vector<int64_t> order(route.in.width);
  for (int64_t row = 0; row < call.rows(route.out); ++row) {
    const float* scores = host_row(route.in, row);
    std::iota(order.begin(), order.end(), 0);
    const bool finite =
        std::all_of(scores, scores + route.in.width, [](float x) { return std::isfinite(x); });
    if (finite) {
      std::ranges::sort(order, [&](int64_t a, int64_t b) {
        return scores[a] == scores[b] ? a < b : scores[a] > scores[b];
      });
    }
    const auto weight = [&](int64_t rank) {
      return std::exp(double{scores[order[rank]]} - scores[order[0]]);
    };
    double total = 0;
    for (int64_t rank = 0; rank < (route.routing.renormalized ? chosen : route.in.width); ++rank) {
      total += weight(rank);
    }
    for (int64_t rank = 0; rank < chosen; ++rank) {
      host_choices(route.out)[row * chosen + rank] = {
          static_cast<float>(index_among(route.routing.local_experts, order[rank])),
          finite ? static_cast<float>(weight(rank) / total) : NAN};
    }
  }
}

std::vector<float> project(const op::Experts::Projection& projection, int64_t slot,
                           std::vector<float> in) {
  const auto operand = [](std::vector<float>& values, int64_t width) {
    const auto bytes = std::as_writable_bytes(std::span(values));
    return Operand{{host_buffer(bytes.data()), 0, bytes.size()}, RowKind::tokens, width};
  };
  const Matrix& matrix = projection.weight.matrix;
  const HostCall call{.launch = {.tokens = std::ssize(in) / matrix.columns}};
  std::vector<float> out(call.launch.tokens * matrix.rows);
  const op::Linear linear =
      product_of(projection, slot, operand(in, matrix.columns), operand(out, matrix.rows), false);
  if (const auto round = rounding_of(projection, slot, linear.in)) reference::apply(*round, call);
  reference::apply(linear, call);
  return out;
}

void apply(const op::Experts& experts, const HostCall& call) {
  const int64_t width = experts.in.width;
  for (int64_t expert = 0; expert < experts.experts; ++expert) {
    const ExpertPass pass = pass_through(experts, call, expert);
    for (int64_t row = 0; row < std::ssize(pass.choices); ++row) {
      std::copy_n(&pass.out[row * width], width,
                  host_row(experts.out, 0) + pass.choices[row] * width);
    }
  }
}

void apply(const op::Mix& mix, const HostCall& call) {
  const int64_t width = mix.out.width;
  const int64_t chosen = mix.in.width / width;
  for (int64_t row = 0; row < call.rows(mix.out); ++row) {
    const RoutedExpert* choices = host_choices(mix.choices) + row * chosen;
    for (int64_t column = 0; column < width; ++column) {
      double sum = 0;
      for (int64_t rank = 0; rank < chosen; ++rank) {
        const double value =
            is_elsewhere(choices[rank]) ? 0 : host_row(mix.in, row)[rank * width + column];
        sum += choices[rank].weight * value;
      }
      host_row(mix.out, row)[column] = static_cast<float>(sum);
    }
  }
}

void apply(const op::Combine& combine, const HostCall& call) {
  for (int64_t i = 0; i < call.rows(combine.out) * combine.out.width; ++i) {
    host_row(combine.out, 0)[i] =
        combined(combine.epilogue, host_row(combine.other, 0)[i], host_row(combine.in, 0)[i]);
  }
}

void apply(const op::Select& select, const HostCall& call) {
  for (int64_t row = 0; row < call.rows(select.out); ++row) {
    std::copy_n(host_row(select.in, call.output_token(row)), select.out.width,
                host_row(select.out, row));
  }
}

void apply(const op::Copy& copy, const HostCall& call) {
  for (int64_t row = 0; row < call.rows(copy.out); ++row) {
    for (int64_t column = 0; column < copy.out.width; ++column) {
      const int64_t from = column - copy.first_column + copy.columns.begin;
      host_row(copy.out, row)[column] =
          copy.columns.contains(from) ? host_row(copy.in, row)[from] : 0;
    }
  }
}

void apply(const op::Multiply& product, const HostCall& /*call*/) {
  multiply(product);
}

void apply(const rule::Any& any, const HostCall& /*call*/) {
  follow(any);
}

void apply(const op::Discard& /*discard*/, const HostCall& /*call*/) {}

}  // namespace

std::vector<float> decoded_row(const Weight& weight, int64_t row) {
  std::vector<float> values(weight.matrix.columns);
  decode_tile(weight.matrix, host_address(weight.region), {row, row + 1},
              {0, weight.matrix.columns}, values.data());
  return values;
}

float gated(const GluParams& gating, double gate, double up) {
  const double limit = gating.limit;
  gate = std::min(gate, limit);
  return static_cast<float>(gate /
                            (1 + std::exp(-(gating.slope + gating.cubic * gate * gate) * gate)) *
                            (std::clamp(up, -limit, limit) + gating.shift));
}

ExpertPass pass_through(const op::Experts& experts, const HostCall& call, int64_t expert) {
  ExpertPass pass;
  const int64_t slot = slot_of(experts, expert);
  for (int64_t i = 0; slot >= 0 && i < call.rows(experts.out) * experts.chosen(); ++i) {
    if (host_choices(experts.choices)[i].expert != static_cast<float>(expert)) continue;
    pass.choices.push_back(i);
    const float* in = host_row(experts.in, i / experts.chosen());
    pass.in.insert(pass.in.end(), in, in + experts.in.width);
  }
  if (pass.choices.empty()) return pass;

  if (experts.up) {
    pass.gates = project(experts.gate, slot, pass.in);
    pass.ups = project(*experts.up, slot, pass.in);
  } else {
    const std::vector<float> both = project(experts.gate, slot, pass.in);
    for (size_t i = 0; i < both.size(); ++i)
      (i % 2 == 0 ? pass.gates : pass.ups).push_back(both[i]);
  }
  for (size_t i = 0; i < pass.gates.size(); ++i) {
    pass.hidden.push_back(gated(experts.gating, pass.gates[i], pass.ups[i]));
  }
  pass.out = project(experts.down, slot, pass.hidden);
  return pass;
}

void run(const Op& operation, const HostCall& call) {
  std::visit([&](const auto& chosen) { reference::apply(chosen, call); }, operation);
}

}  // namespace shardfit::reference
