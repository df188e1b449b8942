// The `OpTest` builders for the ops of a forward pass.

#include <algorithm>
#include <cmath>
#include <numeric>

#include "device/local_index.h"
#include "device/selftest/op_test.h"
#include "quant/half.h"

namespace shardfit {
namespace {

constexpr Matrix kOneFloat{Encoding::f32, 1, 1};

// Returns the layout of a vector, such as a bias, whose encoding suits the weight `matrix`.
Matrix companion_vector(const Matrix& matrix, int64_t length) {
  return {is_quantized(matrix.encoding) ? Encoding::bf16 : matrix.encoding, 1, length};
}

// The static scale is small enough that some values are clamped.
float fixed_scale(const ActivationQuant& input_quant) {
  return input_quant.codes == ActivationQuant::Codes::int8 ? 0.013F : 0.004F;
}

}  // namespace

MoeShape MoeTestConfig::shape() const {
  MoeShape all{num_experts, top_k, gate, gate, gate, input_quant.has_value(), quantize_activations};
  std::swap(all.down.rows, all.down.columns);
  if (gate.groups() == 1) all.down.scaling.group = all.down.columns;
  all.up.encoding = up_encoding.value_or(gate.encoding);
  if (interleaved) {
    all.gate.rows *= 2;
    all.up = {};
  }
  return all;
}

void OpTest::embed(Matrix embedding, bool gathered, bool by_position, float scale,
                   Range local_rows) {
  embedding.rows = kVocabSize;
  for (const SequenceSpan& sequence : sequences_) {
    if (by_position) embedding.rows = std::max(embedding.rows, sequence.cached + sequence.tokens);
  }
  embedding.rows =
      gathered ? launch_.tokens
               : std::max<int64_t>(std::min(embedding.rows, local_rows.end) - local_rows.begin, 1);
  const Weight embedding_weight = weight(embedding, 1);
  // The rows that must not be read hold NaN, where the encoding has one.
  for (int64_t row = 0; gathered && row < embedding.rows; ++row) {
    if (local_rows.contains(by_position ? tokens_[row].position : tokens_[row].id)) continue;
    std::fill_n(&image_[arrays_.back().first + row * embedding.row_bytes()], embedding.row_bytes(),
                kNanByte);
  }
  ops_.emplace_back(op::Embedding{embedding_weight, gathered,
                                  output(RowKind::tokens, embedding.columns), by_position, scale,
                                  local_rows});
}

// The caller sets the op's output.
op::Norm OpTest::norm_of(const Operand& in, const Matrix& matrix, const NormParams& params,
                         bool bias) {
  return {
      in, weight(matrix, 2), params, {}, bias ? std::optional(weight(matrix, 1)) : std::nullopt};
}

void OpTest::norm(Encoding encoding, int64_t width, int64_t groups_per_row,
                  const NormParams& params, bool bias) {
  std::vector<float> values = random_floats(launch_.tokens * width * groups_per_row, 2);
  // A large mean exposes a kernel that computes the variance from the raw sum of squares.
  for (float& value : values) value += params.is_layer_norm ? 10 : 0;
  op::Norm norm = norm_of({add(values), RowKind::tokens, width * groups_per_row},
                          {encoding, 1, width}, params, bias);
  norm.out = output(RowKind::tokens, norm.in.width);
  ops_.emplace_back(norm);
}

void OpTest::linear(const Matrix& matrix, Epilogue epilogue, bool bias, RowKind rows,
                    bool quantize_activations) {
  constexpr int64_t kMargin = 3;
  const int64_t width = matrix.rows + 2 * kMargin;
  op::Linear linear{.in = input(rows == RowKind::logits ? RowKind::outputs : rows, matrix.columns),
                    .weight = weight(matrix, 2 / std::sqrt(static_cast<float>(matrix.columns))),
                    .first_column = kMargin,
                    .epilogue = epilogue,
                    .other = input(rows, width),
                    .out = output(rows, width),
                    .quantize_activations = quantize_activations};
  if (bias) linear.bias = weight(companion_vector(matrix, matrix.rows), 1);
  ops_.emplace_back(linear);
}

void OpTest::fake_quant(const ActivationQuant& input_quant, int64_t width) {
  op::FakeQuant fake_quant{.in = input(RowKind::tokens, width),
                           .params = input_quant,
                           .out = output(RowKind::tokens, width)};
  if (input_quant.scope == ActivationQuant::Scope::fixed) {
    fake_quant.scale = {add(std::vector{fixed_scale(input_quant)}), kOneFloat};
    if (!input_quant.symmetric) fake_quant.zero_point = {add(std::vector{-20.0F}), kOneFloat};
  }
  ops_.emplace_back(fake_quant);
}

void OpTest::rope(int64_t head_dim, int64_t heads, int64_t unrotated) {
  const int64_t rotary_dim = head_dim - unrotated;
  ops_.emplace_back(op::Rope{input(RowKind::tokens, heads * head_dim), head_dim, rotary_dim,
                             input(RowKind::tokens, rotary_dim).region,
                             output(RowKind::tokens, heads * head_dim)});
}

// The pages before each window hold NaN.
Region OpTest::filled_cache(const op::Attention& attention) {
  const KvLayout& layout = attention.layout;
  const int32_t ring = attention.ring_pages;
  const Region cache =
      reserve((ring > 0 ? (sequences_.size() + 1) * ring : pages_.size()) * layout.page_bytes());
  unchecked_.push_back(cache);
  for (const TokenRecord& token : first_tokens_) {
    const int64_t first = attention.first_visible(token.position) / kPageTokens * kPageTokens;
    for (auto position = static_cast<int32_t>(first); position < token.position; ++position) {
      const int32_t page = ring > 0 ? ring_page(ring, token.sequence, position)
                                    : pages_[token.page_table + position / kPageTokens];
      for (int64_t head = 0; head < layout.heads; ++head) {
        const std::vector<float> pair = random_floats(2 * layout.head_dim, 2);
        store_kv(layout, &image_[arrays_.back().first + layout.head_offset(page, head)],
                 position % kPageTokens, pair.data(), &pair[layout.head_dim]);
      }
    }
  }
  return cache;
}

void OpTest::attention(const KvLayout& layout, int64_t group, int64_t window, bool with_rope,
                       const AttentionExtras& extras) {
  const int64_t width = layout.heads * layout.head_dim;
  op::Attention attention{.queries = input(RowKind::tokens, width * group),
                          .keys = input(RowKind::tokens, width),
                          .values = input(RowKind::tokens, width),
                          .layout = layout,
                          .window = window,
                          .scale = 2 / std::sqrt(static_cast<float>(layout.head_dim)),
                          .out = output(RowKind::tokens, layout.heads * layout.value_dim() * group),
                          .ring_pages = extras.ring_pages,
                          .soft_cap = extras.soft_cap,
                          .quantize_activations = extras.quantize_activations};
  if (extras.quantize_activations) {
    // The scaled queries are exact in bf16. The scores are then exact, and the test can be strict.
    std::vector<float> queries = random_floats(launch_.tokens * width * group, 2);
    for (float& query : queries) query = from_bf16(to_bf16(query));
    attention.queries.region = add(queries);
    attention.scale = 0.25F;
  }
  attention.cache = filled_cache(attention);
  if (extras.sinks) attention.sinks = weight({Encoding::bf16, 1, layout.heads * group}, 8);
  if (!with_rope) {
    ops_.emplace_back(attention);
    return;
  }
  const int64_t rotary_dim = layout.head_dim - extras.unrotated;
  const Region cos_sin = add(random_floats(launch_.tokens * rotary_dim, 1));
  for (Operand* operand : {&attention.queries, &attention.keys}) {
    const op::Rope rope{*operand, layout.head_dim, rotary_dim, cos_sin, temporary(operand->width)};
    ops_.emplace_back(rope);
    *operand = rope.out;
  }
  ops_.insert(ops_.end(), {attention, op::Discard{attention.keys.region}});
}

void OpTest::per_head_matmul(Matrix matrix, int64_t heads, const PerHeadRows& head_rows,
                             bool accumulate, RowKind rows) {
  matrix.rows = head_rows.of(heads - 1).end;
  const int64_t inputs = head_rows.inputs(matrix.columns);
  ops_.emplace_back(op::PerHeadMatmul{
      input(rows, heads * inputs), weight(matrix, 2 / std::sqrt(static_cast<float>(inputs))),
      head_rows, output(rows, heads * head_rows.outputs(matrix.columns)), accumulate});
}

void OpTest::causal_conv1d(Encoding encoding, int64_t width, int64_t kernel_size) {
  const int64_t state_floats = (std::ssize(sequences_) + 1) * (kernel_size - 1) * width;
  ops_.emplace_back(op::CausalConv1d{input(RowKind::tokens, width),
                                     weight({encoding, width, kernel_size}, 1),
                                     in_out(state_floats), output(RowKind::tokens, width)});
}

// The states of the sequences that start in the call hold NaN.
void OpTest::gated_delta_net(const DeltaNetShape& heads) {
  std::vector<float> states = random_floats((std::ssize(sequences_) + 1) * heads.floats(), 1);
  for (const TokenRecord& token : first_tokens_) {
    if (token.position == 0)
      std::fill_n(&states[token.sequence * heads.floats()], heads.floats(), NAN);
  }
  const auto of_heads = [&](int64_t count, int64_t each) {
    return input(RowKind::tokens, count * each);
  };
  ops_.emplace_back(op::GatedDeltaNet{
      of_heads(heads.key_heads, heads.key_dim), of_heads(heads.key_heads, heads.key_dim),
      of_heads(heads.value_heads, heads.value_dim), of_heads(heads.value_heads, 1),
      of_heads(heads.value_heads, 1), weight({Encoding::f32, 1, heads.value_heads}, 4),
      weight({Encoding::bf16, 1, heads.value_heads}, 1), heads,
      Region(outputs_.emplace_back(add(states))),
      output(RowKind::tokens, heads.value_heads * heads.value_dim)});
}

rowwise::RouterWeights OpTest::router_weights_op(int64_t num_experts, RowKind rows,
                                                 bool by_scores) {
  const MoeTestConfig config{.num_experts = num_experts, .top_k = 2, .rows = rows};
  return {{1, config.top_k},
          add(random_routing(config)),
          num_experts,
          by_scores ? input(rows, num_experts).region : Region(),
          by_scores ? Weight() : weight({Encoding::f16, 1, num_experts}, 2),
          by_scores ? RouterWeightParams{true, 2.5F} : RouterWeightParams()};
}

void OpTest::rowwise_forward_ops(int64_t width, int64_t groups, RowKind rows) {
  const int64_t all = width * groups;
  const Operand in = input(rows, all);
  const auto add_rowwise = [&](int64_t out_width, const auto& make_op) {
    const Operand out = output(rows, out_width);
    ops_.emplace_back(op::Rowwise{make_op(out.region), in, {}, out});
  };
  for (const bool deinterleave : {false, true}) {
    add_rowwise(all + 3 * groups, [&](const Region& out) {
      return rowwise::StridedCopy{{groups, width},
                                  in.region,
                                  {width, {0, width}, deinterleave},
                                  out,
                                  {width + 3, {2, width + 2}},
                                  deinterleave};
    });
  }
  add_rowwise(all, [&](const Region& out) {
    return rowwise::WeightlessRmsNorm{{groups, width}, in.region, 1e-2F, out};
  });
  add_rowwise(all, [&](const Region& out) {
    return rowwise::Scale{{1, all}, in.region, weight({Encoding::bf16, 1, 1}, 2), out};
  });
  add_rowwise(all, [&](const Region& out) { return rowwise::ExactGelu{{1, all}, in.region, out}; });
  for (const bool has_one_gate : {false, true}) {
    add_rowwise(all, [&](const Region& out) {
      return rowwise::SigmoidGate{
          {1, all}, input(rows, has_one_gate ? 1 : all).region, has_one_gate, in.region, out};
    });
  }
  add_rowwise(all, [&](const Region& out) {
    return rowwise::GroupedTopK{
        {1, all}, in.region, weight({Encoding::f32, 1, all}, 1), {groups, (groups + 1) / 2}, out};
  });
  for (const bool by_scores : {false, true}) {
    add_rowwise(4, [&](const Region& out) {
      rowwise::RouterWeights router_weights = router_weights_op(all, rows, by_scores);
      router_weights.params.local_experts = {1, all};
      router_weights.out = out;
      return router_weights;
    });
  }
}

void OpTest::unary(const UnaryOp& function, int64_t width, RowKind rows) {
  // Cubes come near zero and reach both ends of the exponential's range.
  std::vector<float> values = random_floats(launch_.count(rows) * width, 6);
  for (float& value : values) value *= value * value;
  ops_.emplace_back(op::Unary{{add(values), rows, width}, function, output(rows, width)});
}

void OpTest::route(int64_t num_experts, const RouterParams& routing, RowKind rows) {
  constexpr float kNotFinite[] = {NAN, INFINITY, -INFINITY};
  std::vector<float> scores = random_floats(launch_.count(rows) * num_experts, 4);
  for (int64_t row = 0; row < launch_.count(rows); ++row) {
    for (float& score : std::span(&scores[row * num_experts], num_experts)) {
      // Odd rows have ties. Even rows overflow a softmax that does not subtract the maximum.
      score = row % 2 == 1 ? std::round(score) : score + 100;
    }
    if (row % 3 == 2) scores[row * num_experts + random_() % num_experts] = kNotFinite[row / 3 % 3];
  }
  ops_.emplace_back(
      op::Route{{add(scores), rows, num_experts}, routing, output(rows, 2 * routing.top_k)});
}

// A cache line of NaN separates the slots.
StackedWeight OpTest::stacked_weight(const Matrix& matrix, int64_t slots,
                                     const std::function<std::vector<std::byte>()>& make) {
  const uint64_t stride = round_up(matrix.bytes(), 64) + 64;
  const Region region = reserve((slots - 1) * stride + matrix.bytes());
  for (int64_t slot = 0; slot < slots; ++slot) {
    std::ranges::copy(make(), &image_[arrays_.back().first + slot * stride]);
  }
  return {region, matrix, stride};
}

op::MoeFfn::Projection OpTest::projection(const Matrix& matrix, const MoeTestConfig& config,
                                          int64_t slots) {
  const auto weights = [&](const Matrix& each, float spread) {
    return stacked_weight(each, slots, [&] { return random_weight(each, spread, random_); });
  };
  // Makes one number per slot, between `low` and twice `low`. For a `low` of -16 the numbers are
  // integers, as zero points must be.
  const auto numbers = [&](float low) {
    return stacked_weight(kOneFloat, slots, [&] {
      const float value = low * static_cast<float>(8 + random_() % 9) / 8;
      const auto bytes = std::as_bytes(std::span(&value, 1));
      return std::vector(bytes.begin(), bytes.end());
    });
  };
  op::MoeFfn::Projection made{
      .weight = weights(matrix, 2 / std::sqrt(static_cast<float>(matrix.columns))),
      .input_quant = config.input_quant};
  if (config.biases) made.bias = weights(companion_vector(matrix, matrix.rows), 1);
  if (config.input_quant && config.input_quant->scope == ActivationQuant::Scope::fixed) {
    made.scale = numbers(fixed_scale(*config.input_quant));
    if (!config.input_quant->symmetric) made.zero_point = numbers(-16);
  }
  return made;
}

std::vector<RoutedExpert> OpTest::random_routing(const MoeTestConfig& config) {
  std::vector<float> order(config.remote_experts > 0
                               ? config.num_experts
                               : std::max(config.num_experts - 1, config.top_k));
  std::iota(order.begin(), order.end(), 0.0F);
  order.resize(order.size() + config.remote_experts, RoutedExpert::kRemote);
  std::vector<RoutedExpert> routed;
  for (int64_t row = 0; row < launch_.count(config.rows); ++row) {
    std::shuffle(order.begin(), order.end(), random_);
    if (config.hot_expert) std::swap(*std::ranges::find(order, 1.0F), order[row % config.top_k]);
    for (int64_t k = 0; k < config.top_k; ++k) {
      routed.push_back({order[k], 1 / (static_cast<float>(k + 2) + random_floats(1, 0.5)[0])});
    }
  }
  return routed;
}

void OpTest::moe_ffn(const MoeTestConfig& config) {
  const MoeShape shape = config.shape();
  const int64_t width = shape.gate.columns;
  const int64_t slots = config.slots == MoeTestConfig::Slots::one ? 2 : config.num_experts;
  const std::vector<RoutedExpert> routed = random_routing(config);
  op::MoeFfn layer{.in = input(config.rows, width),
                   .routed = {add(routed), config.rows, 2 * config.top_k},
                   .num_experts = config.num_experts,
                   .gate = projection(shape.gate, config, slots),
                   .down = projection(shape.down, config, slots),
                   .gating = config.gating,
                   .out = output(config.rows, config.top_k * width),
                   .quantize_activations = config.quantize_activations};
  if (!config.interleaved) layer.up = projection(shape.up, config, slots);

  std::vector<int32_t> slot_table(config.num_experts, -1);
  if (config.slots == MoeTestConfig::Slots::one) {
    const auto first = std::ranges::find_if_not(routed, is_remote);
    if (first != routed.end()) slot_table[static_cast<size_t>(first->expert)] = 1;
  } else {
    std::iota(slot_table.begin(), slot_table.end(), 0);
    std::shuffle(slot_table.begin(), slot_table.end(), random_);
    for (size_t expert = 2; expert < slot_table.size(); expert += 3) slot_table[expert] = -1;
  }
  if (config.slots != MoeTestConfig::Slots::identity) layer.slots = add(slot_table);
  ops_.emplace_back(layer);
}

void OpTest::moe_combine(const MoeTestConfig& config) {
  const int64_t width = config.gate.columns;
  const std::vector<RoutedExpert> routed = random_routing(config);
  std::vector<float> expert_outputs = random_floats(std::ssize(routed) * width, 2);
  for (size_t i = 0; i < routed.size(); ++i) {
    if (is_remote(routed[i])) std::fill_n(&expert_outputs[i * width], width, NAN);
  }
  ops_.emplace_back(op::MoeCombine{{add(expert_outputs), config.rows, config.top_k * width},
                                   {add(routed), config.rows, 2 * config.top_k},
                                   output(config.rows, width)});
}

void OpTest::binary(Epilogue epilogue, int64_t width) {
  // Gates far from zero reach both ends of the exponential's range.
  const Operand other{add(random_floats(launch_.tokens * width, 120)), RowKind::tokens, width};
  ops_.emplace_back(
      op::Binary{epilogue, other, input(RowKind::tokens, width), output(RowKind::tokens, width)});
}

void OpTest::gather_rows(int64_t width) {
  ops_.emplace_back(op::GatherRows{input(RowKind::tokens, width), output(RowKind::outputs, width)});
}

void OpTest::copy_columns(int64_t in_width, Range columns, int64_t out_width, int64_t first_column,
                          RowKind rows) {
  const Operand in = columns.empty() ? Operand() : input(rows, in_width);
  ops_.emplace_back(op::CopyColumns{in, columns, first_column, output(rows, out_width)});
}

void OpTest::linear_between_copies(const Matrix& matrix) {
  const int64_t wide = matrix.columns + 5;
  op::Norm norm =
      norm_of(input(RowKind::tokens, wide), companion_vector(matrix, wide), kRmsNorm, false);
  norm.out = temporary(wide);
  const op::CopyColumns part{norm.out, {3, 3 + matrix.columns}, 0, temporary(matrix.columns)};
  const op::Linear linear{
      .in = part.out,
      .weight = weight(matrix, 1 / std::sqrt(static_cast<float>(matrix.columns))),
      .out = temporary(matrix.rows)};
  const op::CopyColumns padded{
      linear.out, {0, matrix.rows}, 2, output(RowKind::tokens, matrix.rows + 9)};
  ops_.insert(ops_.end(), {norm, part, op::Discard{norm.out.region}, linear,
                           op::Discard{part.out.region}, padded, op::Discard{linear.out.region}});
}

void OpTest::norm_then_linears(const Matrix& matrix, bool gated, bool quantize_activations,
                               const NormParams& params, bool norm_bias, Epilogue gate) {
  op::Norm norm = norm_of(input(RowKind::tokens, matrix.columns),
                          companion_vector(matrix, matrix.columns), params, norm_bias);
  norm.out = temporary(matrix.columns);
  const auto make_linear = [&](const Operand& out) {
    return op::Linear{.in = norm.out,
                      .weight = weight(matrix, 1 / std::sqrt(static_cast<float>(matrix.columns))),
                      .bias = weight(companion_vector(matrix, matrix.rows), 1),
                      .out = out,
                      .quantize_activations = quantize_activations};
  };
  const op::Linear first =
      make_linear(gated ? temporary(matrix.rows) : output(RowKind::tokens, matrix.rows));
  op::Linear second = make_linear(output(RowKind::tokens, matrix.rows));
  second.epilogue = gated ? gate : Epilogue::none;
  second.other = gated ? first.out : Operand();
  ops_.insert(ops_.end(), {norm, first, second, op::Discard{norm.out.region}});
  if (gated) ops_.emplace_back(op::Discard{first.out.region});
}

}  // namespace shardfit
