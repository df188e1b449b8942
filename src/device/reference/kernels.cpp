#include "device/reference/kernels.h"

#include <algorithm>
#include <cmath>
#include <numbers>
#include <numeric>
#include <vector>

#include "device/host_fake_quant.h"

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

double soft_capped(double x, double cap) {
  return cap * std::tanh(x / cap);
}

float apply_epilogue(Epilogue epilogue, double other, double value) {
  if (epilogue == Epilogue::silu_gate) return gated({}, other, value);
  return static_cast<float>(epilogue == Epilogue::add ? other + value : gelu(other) * value);
}

void run_op(const op::Embedding& embed, const HostCall& call) {
  for (int64_t row = 0; row < call.rows(embed.out); ++row) {
    const int64_t entry = call.embedding_row(embed, row);
    std::ranges::transform(
        entry < 0 ? std::vector<float>(embed.out.width) : decoded_row(embed.weight, entry),
        host_row(embed.out, row), [&](float x) { return x * embed.scale; });
  }
}

void run_op(const op::Norm& norm, const HostCall& call) {
  const int64_t run = norm.weight.matrix.columns;
  const std::vector<float> weight = decoded_row(norm.weight, 0);
  const auto bias = norm.bias ? decoded_row(*norm.bias, 0) : std::vector<float>(run);
  const auto count = static_cast<double>(run);
  for (int64_t start = 0; start < call.rows(norm.out) * norm.out.width; start += run) {
    const float* in = host_row(norm.in, 0) + start;
    const double mean = norm.params.is_layer_norm ? std::accumulate(in, in + run, 0.0) / count : 0;
    double squares = 0;
    for (int64_t i = 0; i < run; ++i) squares += (in[i] - mean) * (in[i] - mean);
    const double rms = std::sqrt(squares / count + norm.params.epsilon);
    for (int64_t i = 0; i < run; ++i) {
      const double factor = weight[i] + (norm.params.unit_offset ? 1.0 : 0.0);
      host_row(norm.out, 0)[start + i] =
          static_cast<float>((in[i] - mean) / rms * factor + bias[i]);
    }
  }
}

void run_op(const op::Linear& linear, const HostCall& call) {
  const Matrix& matrix = linear.weight.matrix;
  const auto bias = linear.bias ? decoded_row(*linear.bias, 0) : std::vector<float>(matrix.rows);
  for (int64_t weight_row = 0; weight_row < matrix.rows; ++weight_row) {
    const std::vector<float> weights = decoded_row(linear.weight, weight_row);
    const int64_t column = linear.first_column + weight_row;
    for (int64_t row = 0; row < call.rows(linear.out); ++row) {
      const float* in = host_row(linear.in, call.launch.first_input_row(linear) + row);
      const double matmul = dot(in, weights.data(), matrix.columns) + bias[weight_row];
      host_row(linear.out, row)[column] =
          linear.epilogue == Epilogue::none
              ? static_cast<float>(matmul)
              : apply_epilogue(linear.epilogue, host_row(linear.other, row)[column], matmul);
    }
  }
}

void run_op(const op::FakeQuant& fake_quant, const HostCall& call) {
  for (int64_t at = 0; at < call.rows(fake_quant.out) * fake_quant.out.width;) {
    const Range scope = quant_scope_of(fake_quant, call, at);
    const float* in = host_row(fake_quant.in, 0);
    const auto [low, high] = std::minmax_element(in + scope.begin, in + scope.end);
    const FakeQuantGrid grid = quant_grid_of(fake_quant, *low, *high);
    for (; at < scope.end; ++at) host_row(fake_quant.out, 0)[at] = grid.nearest(in[at]);
  }
}

void run_op(const op::Rope& rope, const HostCall& call) {
  const int64_t half = rope.rotary_dim / 2;
  for (int64_t row = 0; row < call.rows(rope.out); ++row) {
    const float* cosines = host_cos_sin(rope, row);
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
    scores.push_back(attention.soft_cap == 0 ? score : soft_capped(score, attention.soft_cap));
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

void run_op(const op::Attention& attention, const HostCall& call) {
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

void run_op(const op::PerHeadMatmul& matmul, const HostCall& call) {
  const bool transposed = matmul.head_rows.transposed;
  for (int64_t head = 0; head < matmul.heads(); ++head) {
    std::vector<std::vector<float>> weights;
    for (int64_t i = 0; i < matmul.head_rows.rows.size(); ++i) {
      weights.push_back(decoded_row(matmul.weight, matmul.head_rows.of(head).begin + i));
    }
    for (int64_t row = 0; row < call.rows(matmul.out); ++row) {
      const float* in = host_row(matmul.in, row) + head * matmul.inputs();
      float* out = host_row(matmul.out, row) + head * matmul.outputs();
      for (int64_t i = 0; i < matmul.outputs(); ++i) {
        double sum = matmul.accumulate ? out[i] : 0;
        for (int64_t k = 0; k < matmul.inputs(); ++k) {
          sum += double{in[k]} * (transposed ? weights[k][i] : weights[i][k]);
        }
        out[i] = static_cast<float>(sum);
      }
    }
  }
}

void run_op(const op::Rowwise& each_row, const HostCall& call) {
  reference::run_op(each_row.for_rows(call.rows(each_row.out)), call);
}

void run_op(const op::Unary& unary, const HostCall& call) {
  const UnaryOp& function = unary.function;
  for (int64_t i = 0; i < call.rows(unary.out) * unary.out.width; ++i) {
    const double x = host_row(unary.in, 0)[i];
    host_row(unary.out, 0)[i] = static_cast<float>(function.kind == UnaryOp::Kind::gelu ? gelu(x)
                                                   : function.kind == UnaryOp::Kind::scale
                                                       ? function.factor * x
                                                       : soft_capped(x, function.factor));
  }
}

void run_op(const op::Route& route, const HostCall& call) {
  const int64_t top_k = route.routing.top_k;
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
    const auto weight = [&](int64_t k) {
      return std::exp(double{scores[order[k]]} - scores[order[0]]);
    };
    double total = 0;
    for (int64_t k = 0; k < (route.routing.renormalized ? top_k : route.in.width); ++k) {
      total += weight(k);
    }
    for (int64_t k = 0; k < top_k; ++k) {
      host_routed(route.out)[row * top_k + k] = {
          static_cast<float>(local_index(route.routing.local_experts, order[k])),
          finite ? static_cast<float>(weight(k) / total) : NAN};
    }
  }
}

std::vector<float> project(const op::MoeFfn::Projection& projection, int64_t slot,
                           std::vector<float> in) {
  const auto operand = [](std::vector<float>& values, int64_t width) {
    const auto bytes = std::as_writable_bytes(std::span(values));
    return Operand{{host_buffer(bytes.data()), 0, bytes.size()}, RowKind::tokens, width};
  };
  const Matrix& matrix = projection.weight.matrix;
  const HostCall call{.launch = {.tokens = std::ssize(in) / matrix.columns}};
  std::vector<float> out(call.launch.tokens * matrix.rows);
  const op::Linear linear =
      projection.linear(slot, operand(in, matrix.columns), operand(out, matrix.rows), false);
  if (const auto fake_quant = projection.fake_quant(slot, linear.in, linear.in))
    run_op(*fake_quant, call);
  run_op(linear, call);
  return out;
}

void run_op(const op::MoeFfn& moe, const HostCall& call) {
  const int64_t width = moe.in.width;
  for (int64_t expert = 0; expert < moe.num_experts; ++expert) {
    const ExpertTrace trace = run_expert(moe, call, expert);
    for (int64_t row = 0; row < std::ssize(trace.routed_indices); ++row) {
      std::copy_n(&trace.out[row * width], width,
                  host_row(moe.out, 0) + trace.routed_indices[row] * width);
    }
  }
}

void run_op(const op::MoeCombine& combine, const HostCall& call) {
  const int64_t width = combine.out.width;
  const int64_t top_k = combine.in.width / width;
  for (int64_t row = 0; row < call.rows(combine.out); ++row) {
    const RoutedExpert* routed = host_routed(combine.routed) + row * top_k;
    for (int64_t column = 0; column < width; ++column) {
      double sum = 0;
      for (int64_t k = 0; k < top_k; ++k) {
        const double value =
            is_remote(routed[k]) ? 0 : host_row(combine.in, row)[k * width + column];
        sum += routed[k].weight * value;
      }
      host_row(combine.out, row)[column] = static_cast<float>(sum);
    }
  }
}

void run_op(const op::Binary& binary, const HostCall& call) {
  for (int64_t i = 0; i < call.rows(binary.out) * binary.out.width; ++i) {
    host_row(binary.out, 0)[i] =
        apply_epilogue(binary.epilogue, host_row(binary.other, 0)[i], host_row(binary.in, 0)[i]);
  }
}

void run_op(const op::GatherRows& gather, const HostCall& call) {
  for (int64_t row = 0; row < call.rows(gather.out); ++row) {
    std::copy_n(host_row(gather.in, call.output_token(row)), gather.out.width,
                host_row(gather.out, row));
  }
}

void run_op(const op::CopyColumns& copy, const HostCall& call) {
  for (int64_t row = 0; row < call.rows(copy.out); ++row) {
    for (int64_t column = 0; column < copy.out.width; ++column) {
      const int64_t from = column - copy.first_column + copy.columns.begin;
      host_row(copy.out, row)[column] =
          copy.columns.contains(from) ? host_row(copy.in, row)[from] : 0;
    }
  }
}

void run_op(const op::Discard& /*discard*/, const HostCall& /*call*/) {}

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

ExpertTrace run_expert(const op::MoeFfn& moe, const HostCall& call, int64_t expert) {
  ExpertTrace trace;
  const int64_t slot = slot_of(moe, expert);
  for (int64_t i = 0; slot >= 0 && i < call.rows(moe.out) * moe.top_k(); ++i) {
    if (host_routed(moe.routed)[i].expert != static_cast<float>(expert)) continue;
    trace.routed_indices.push_back(i);
    const float* in = host_row(moe.in, i / moe.top_k());
    trace.in.insert(trace.in.end(), in, in + moe.in.width);
  }
  if (trace.routed_indices.empty()) return trace;

  if (moe.up) {
    trace.gates = project(moe.gate, slot, trace.in);
    trace.ups = project(*moe.up, slot, trace.in);
  } else {
    const std::vector<float> both = project(moe.gate, slot, trace.in);
    for (size_t i = 0; i < both.size(); ++i)
      (i % 2 == 0 ? trace.gates : trace.ups).push_back(both[i]);
  }
  for (size_t i = 0; i < trace.gates.size(); ++i) {
    trace.hidden.push_back(gated(moe.gating, trace.gates[i], trace.ups[i]));
  }
  trace.out = project(moe.down, slot, trace.hidden);
  return trace;
}

void run(const Op& operation, const HostCall& call) {
  std::visit([&](const auto& typed) { run_op(typed, call); }, operation);
}

}  // namespace shardfit::reference
