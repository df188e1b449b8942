#include "device/reference/steps.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <vector>

#include "device/host_rounding.h"

namespace shardfit::reference {
namespace {

std::vector<float> decoded_row(const Weight& weight, int64_t row) {
  std::vector<float> values(weight.matrix.columns);
  decode_tile(weight.matrix, host_address(weight.region), {row, row + 1},
              {0, weight.matrix.columns}, values.data());
  return values;
}

double dot(const float* a, const float* b, int64_t count) {
  double sum = 0;
  for (int64_t i = 0; i < count; ++i) sum += double{a[i]} * b[i];
  return sum;
}

float combined(Epilogue epilogue, double other, double value) {
  return static_cast<float>(epilogue == Epilogue::add ? other + value
                                                      : other / (1 + std::exp(-other)) * value);
}

void apply(const op::Embed& embed, const HostCall& call) {
  for (int64_t row = 0; row < call.rows(embed.out); ++row) {
    std::ranges::copy(decoded_row(embed.table, embed.gathered ? row : call.token(row).id),
                      host_row(embed.out, row));
  }
}

void apply(const op::Norm& norm, const HostCall& call) {
  const std::vector<float> weight = decoded_row(norm.weight, 0);
  const int64_t run = norm.weight.matrix.columns;
  for (int64_t start = 0; start < call.rows(norm.out) * norm.out.width; start += run) {
    const float* in = host_row(norm.in, 0) + start;
    const double rms = std::sqrt(dot(in, in, run) / static_cast<double>(run) + norm.epsilon);
    for (int64_t i = 0; i < run; ++i) {
      host_row(norm.out, 0)[start + i] = static_cast<float>(in[i] / rms * weight[i]);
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
    const RoundingGrid grid = grid_of(round, *least, *most);
    for (; at < scope.end; ++at) host_row(round.out, 0)[at] = grid.nearest(in[at]);
  }
}

void apply(const op::Rope& rope, const HostCall& call) {
  const int64_t half = rope.head_dim / 2;
  for (int64_t row = 0; row < call.rows(rope.out); ++row) {
    const float* cosines = call.angles(row, rope.head_dim);
    const float* sines = cosines + half;
    for (int64_t head = 0; head < rope.out.width; head += rope.head_dim) {
      const float* in = host_row(rope.in, row) + head;
      float* out = host_row(rope.out, row) + head;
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
  std::vector<float> values((token.position + 1 - first) * head_dim);
  for (int64_t position = first; position <= token.position; ++position) {
    load_kv(attention.layout, call.cached_head(attention, token, position, head / group),
            position % kPageTokens, key.data(), &values[scores.size() * head_dim]);
    scores.push_back(attention.scale *
                     dot(host_row(attention.queries, row) + head * head_dim, key.data(), head_dim));
  }
  const double largest = *std::ranges::max_element(scores);
  for (double& score : scores) score = std::exp(score - largest);
  const double total = std::reduce(scores.begin(), scores.end());
  for (int64_t i = 0; i < head_dim; ++i) {
    double sum = 0;
    for (size_t seen = 0; seen < scores.size(); ++seen)
      sum += scores[seen] * values[seen * head_dim + i];
    host_row(attention.out, row)[head * head_dim + i] = static_cast<float>(sum / total);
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

void apply(const op::Discard& /*discard*/, const HostCall& /*call*/) {}

}  // namespace

void run(const Op& operation, const HostCall& call) {
  std::visit([&](const auto& chosen) { reference::apply(chosen, call); }, operation);
}

}  // namespace shardfit::reference
