// The `OpTest` builders for the ops of a forward pass.

#include <algorithm>
#include <cmath>
#include <numeric>

#include "device/held.h"
#include "device/random_weight.h"
#include "device/step_case.h"

namespace shardfit {
namespace {

constexpr Matrix kOneFloat{Encoding::f32, 1, 1};

// Returns the layout of a vector, such as a bias, whose encoding suits the weight `matrix`.
Matrix vector_beside(const Matrix& matrix, int64_t length) {
  return {is_quantized(matrix.encoding) ? Encoding::bf16 : matrix.encoding, 1, length};
}

// The static scale is small enough that some values are clamped.
float fixed_scale(const ActivationQuant& rounding) {
  return rounding.codes == ActivationQuant::Codes::int8 ? 0.013F : 0.004F;
}

}  // namespace

MoeShape ExpertsCase::shape() const {
  MoeShape all{experts, chosen, gate, gate, gate, rounding.has_value(), may_round};
  std::swap(all.down.rows, all.down.columns);
  if (gate.groups() == 1) all.down.scaling.group = all.down.columns;
  all.up.encoding = up_encoding.value_or(gate.encoding);
  if (interleaved) {
    all.gate.rows *= 2;
    all.up = {};
  }
  return all;
}

void StepCase::embed(Encoding encoding, int64_t width, bool gathered) {
  embed({encoding, 0, width}, gathered);
}

void StepCase::embed(Matrix table, bool gathered, bool by_position, float scale, Range held) {
  table.rows = kTableRows;
  for (const Run& run : runs_) {
    if (by_position) table.rows = std::max(table.rows, run.cached + run.tokens);
  }
  table.rows =
      gathered ? launch_.tokens : std::max<int64_t>(std::min(table.rows, held.end) - held.begin, 1);
  const Weight entries = weight(table, 1);
  // The rows that must not be read hold NaN, where the encoding has one.
  for (int64_t row = 0; gathered && row < table.rows; ++row) {
    if (held.contains(by_position ? tokens_[row].position : tokens_[row].id)) continue;
    std::fill_n(&image_[arrays_.back().first + row * table.row_bytes()], table.row_bytes(),
                kNanByte);
  }
  ops_.emplace_back(op::Embed{entries, gathered, output(RowKind::tokens, table.columns),
                              by_position, scale, held});
}

// The caller sets the op's output.
op::Norm StepCase::norm_of(const Operand& in, const Matrix& matrix, const NormParams& form,
                           bool bias) {
  return {in, weight(matrix, 2), form, {}, bias ? std::optional(weight(matrix, 1)) : std::nullopt};
}

void StepCase::norm(Encoding encoding, int64_t width, int64_t runs_in_row, const NormParams& form,
                    bool bias) {
  std::vector<float> values = random_floats(launch_.tokens * width * runs_in_row, 2);
  // A large mean exposes a kernel that computes the variance from the raw sum of squares.
  for (float& value : values) value += form.is_layer_norm ? 10 : 0;
  op::Norm norm = norm_of({add(values), RowKind::tokens, width * runs_in_row}, {encoding, 1, width},
                          form, bias);
  norm.out = output(RowKind::tokens, norm.in.width);
  ops_.emplace_back(norm);
}

void StepCase::linear(const Matrix& matrix, Epilogue epilogue, bool bias, RowKind rows,
                      bool may_round) {
  constexpr int64_t kMargin = 3;
  const int64_t width = matrix.rows + 2 * kMargin;
  op::Linear linear{.in = input(rows == RowKind::logits ? RowKind::outputs : rows, matrix.columns),
                    .weight = weight(matrix, 2 / std::sqrt(static_cast<float>(matrix.columns))),
                    .first_column = kMargin,
                    .epilogue = epilogue,
                    .other = input(rows, width),
                    .out = output(rows, width),
                    .may_round = may_round};
  if (bias) linear.bias = weight(vector_beside(matrix, matrix.rows), 1);
  ops_.emplace_back(linear);
}

void StepCase::round(const ActivationQuant& rounding, int64_t width) {
  op::Round round{.in = input(RowKind::tokens, width),
                  .rounding = rounding,
                  .out = output(RowKind::tokens, width)};
  if (rounding.scope == ActivationQuant::Scope::fixed) {
    round.scale = {add(std::vector{fixed_scale(rounding)}), kOneFloat};
    if (!rounding.symmetric) round.zero_point = {add(std::vector{-20.0F}), kOneFloat};
  }
  ops_.emplace_back(round);
}

void StepCase::rope(int64_t head_dim, int64_t heads, int64_t unrotated) {
  const int64_t rotated = head_dim - unrotated;
  ops_.emplace_back(op::Rope{input(RowKind::tokens, heads * head_dim), head_dim, rotated,
                             input(RowKind::tokens, rotated).region,
                             output(RowKind::tokens, heads * head_dim)});
}

// The pages before each window hold NaN.
Region StepCase::filled_cache(const op::Attention& attention) {
  const KvLayout& layout = attention.layout;
  const int32_t ring = attention.ring_pages;
  const Region cache =
      reserve((ring > 0 ? (runs_.size() + 1) * ring : pages_.size()) * layout.page_bytes());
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

void StepCase::attention(const KvLayout& layout, int64_t group, int64_t window, bool rotated,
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
                          .soft_cap = extras.soft_cap};
  attention.cache = filled_cache(attention);
  if (extras.sinks) attention.sinks = weight({Encoding::bf16, 1, layout.heads * group}, 8);
  if (!rotated) {
    ops_.emplace_back(attention);
    return;
  }
  const int64_t turned_part = layout.head_dim - extras.unrotated;
  const Region angles = add(random_floats(launch_.tokens * turned_part, 1));
  for (Operand* turned : {&attention.queries, &attention.keys}) {
    const op::Rope rope{*turned, layout.head_dim, turned_part, angles, temporary(turned->width)};
    ops_.emplace_back(rope);
    *turned = rope.out;
  }
  ops_.insert(ops_.end(), {attention, op::Discard{attention.keys.region}});
}

void StepCase::head_product(Matrix matrix, int64_t heads, const PerHeadRows& form, bool adds,
                            RowKind rows) {
  matrix.rows = form.of(heads - 1).end;
  const int64_t inputs = form.inputs(matrix.columns);
  ops_.emplace_back(op::HeadProduct{input(rows, heads * inputs),
                                    weight(matrix, 2 / std::sqrt(static_cast<float>(inputs))), form,
                                    output(rows, heads * form.outputs(matrix.columns)), adds});
}

void StepCase::activate(const UnaryOp& activation, int64_t width, RowKind rows) {
  // Cubes come near zero and reach both ends of the exponential's range.
  std::vector<float> values = random_floats(launch_.count(rows) * width, 6);
  for (float& value : values) value *= value * value;
  ops_.emplace_back(op::Activate{{add(values), rows, width}, activation, output(rows, width)});
}

void StepCase::route(int64_t experts, const RouterParams& routing, RowKind rows) {
  constexpr float kNotFinite[] = {NAN, INFINITY, -INFINITY};
  std::vector<float> scores = random_floats(launch_.count(rows) * experts, 4);
  for (int64_t row = 0; row < launch_.count(rows); ++row) {
    for (float& score : std::span(&scores[row * experts], experts)) {
      // Odd rows have ties. Even rows overflow a softmax that does not subtract the maximum.
      score = row % 2 == 1 ? std::round(score) : score + 100;
    }
    if (row % 3 == 2) scores[row * experts + random_() % experts] = kNotFinite[row / 3 % 3];
  }
  ops_.emplace_back(
      op::Route{{add(scores), rows, experts}, routing, output(rows, 2 * routing.top_k)});
}

// A cache line of NaN separates the slots.
Stack StepCase::stack(const Matrix& matrix, int64_t slots,
                      const std::function<std::vector<std::byte>()>& make) {
  const uint64_t stride = round_up(matrix.bytes(), 64) + 64;
  const Region region = reserve((slots - 1) * stride + matrix.bytes());
  for (int64_t slot = 0; slot < slots; ++slot) {
    std::ranges::copy(make(), &image_[arrays_.back().first + slot * stride]);
  }
  return {region, matrix, stride};
}

op::Experts::Projection StepCase::projection(const Matrix& matrix, const ExpertsCase& given,
                                             int64_t slots) {
  const auto weights = [&](const Matrix& each, float spread) {
    return stack(each, slots, [&] { return random_weight(each, spread, random_); });
  };
  // Makes one number per slot, between `low` and twice `low`. For a `low` of -16 the numbers are
  // integers, as zero points must be.
  const auto numbers = [&](float least) {
    return stack(kOneFloat, slots, [&] {
      const float value = least * static_cast<float>(8 + random_() % 9) / 8;
      const auto bytes = std::as_bytes(std::span(&value, 1));
      return std::vector(bytes.begin(), bytes.end());
    });
  };
  op::Experts::Projection made{
      .weight = weights(matrix, 2 / std::sqrt(static_cast<float>(matrix.columns))),
      .rounding = given.rounding};
  if (given.biases) made.bias = weights(vector_beside(matrix, matrix.rows), 1);
  if (given.rounding && given.rounding->scope == ActivationQuant::Scope::fixed) {
    made.scale = numbers(fixed_scale(*given.rounding));
    if (!given.rounding->symmetric) made.zero_point = numbers(-16);
  }
  return made;
}

std::vector<RoutedExpert> StepCase::random_choices(const ExpertsCase& given) {
  std::vector<float> order(given.elsewhere > 0 ? given.experts
                                               : std::max(given.experts - 1, given.chosen));
  std::iota(order.begin(), order.end(), 0.0F);
  order.resize(order.size() + given.elsewhere, RoutedExpert::kRemote);
  std::vector<RoutedExpert> choices;
  for (int64_t row = 0; row < launch_.count(given.rows); ++row) {
    std::shuffle(order.begin(), order.end(), random_);
    if (given.crowded) std::swap(*std::ranges::find(order, 1.0F), order[row % given.chosen]);
    for (int64_t rank = 0; rank < given.chosen; ++rank) {
      choices.push_back(
          {order[rank], 1 / (static_cast<float>(rank + 2) + random_floats(1, 0.5)[0])});
    }
  }
  return choices;
}

void StepCase::experts(const ExpertsCase& given) {
  const MoeShape shape = given.shape();
  const int64_t width = shape.gate.columns;
  const int64_t slots = given.slots == ExpertsCase::Slots::one ? 2 : given.experts;
  const std::vector<RoutedExpert> choices = random_choices(given);
  op::Experts layer{.in = input(given.rows, width),
                    .choices = {add(choices), given.rows, 2 * given.chosen},
                    .experts = given.experts,
                    .gate = projection(shape.gate, given, slots),
                    .down = projection(shape.down, given, slots),
                    .gating = given.gating,
                    .out = output(given.rows, given.chosen * width),
                    .may_round = given.may_round};
  if (!given.interleaved) layer.up = projection(shape.up, given, slots);

  std::vector<int32_t> table(given.experts, -1);
  if (given.slots == ExpertsCase::Slots::one) {
    const auto first = std::ranges::find_if_not(choices, is_elsewhere);
    if (first != choices.end()) table[static_cast<size_t>(first->expert)] = 1;
  } else {
    std::iota(table.begin(), table.end(), 0);
    std::shuffle(table.begin(), table.end(), random_);
    for (size_t expert = 2; expert < table.size(); expert += 3) table[expert] = -1;
  }
  if (given.slots != ExpertsCase::Slots::own) layer.slots = add(table);
  ops_.emplace_back(layer);
}

void StepCase::mix(int64_t width, int64_t chosen, RowKind rows) {
  mix({.gate = {.columns = width}, .chosen = chosen, .rows = rows});
}

void StepCase::mix(const ExpertsCase& given) {
  const int64_t width = given.gate.columns;
  const std::vector<RoutedExpert> choices = random_choices(given);
  std::vector<float> runs = random_floats(std::ssize(choices) * width, 2);
  for (size_t i = 0; i < choices.size(); ++i) {
    if (is_elsewhere(choices[i])) std::fill_n(&runs[i * width], width, NAN);
  }
  ops_.emplace_back(op::Mix{{add(runs), given.rows, given.chosen * width},
                            {add(choices), given.rows, 2 * given.chosen},
                            output(given.rows, width)});
}

void StepCase::combine(Epilogue epilogue, int64_t width) {
  // Gates far from zero reach both ends of the exponential's range.
  const Operand other{add(random_floats(launch_.tokens * width, 120)), RowKind::tokens, width};
  ops_.emplace_back(
      op::Combine{epilogue, other, input(RowKind::tokens, width), output(RowKind::tokens, width)});
}

void StepCase::select(int64_t width) {
  ops_.emplace_back(op::Select{input(RowKind::tokens, width), output(RowKind::outputs, width)});
}

void StepCase::copy(int64_t in_width, Range columns, int64_t out_width, int64_t first_column,
                    RowKind rows) {
  const Operand in = columns.empty() ? Operand() : input(rows, in_width);
  ops_.emplace_back(op::Copy{in, columns, first_column, output(rows, out_width)});
}

void StepCase::product_between_copies(const Matrix& matrix) {
  const int64_t wide = matrix.columns + 5;
  op::Norm norm =
      norm_of(input(RowKind::tokens, wide), vector_beside(matrix, wide), kRmsNorm, false);
  norm.out = temporary(wide);
  const op::Copy part{norm.out, {3, 3 + matrix.columns}, 0, temporary(matrix.columns)};
  const op::Linear linear{
      .in = part.out,
      .weight = weight(matrix, 1 / std::sqrt(static_cast<float>(matrix.columns))),
      .out = temporary(matrix.rows)};
  const op::Copy padded{linear.out, {0, matrix.rows}, 2, output(RowKind::tokens, matrix.rows + 9)};
  ops_.insert(ops_.end(), {norm, part, op::Discard{norm.out.region}, linear,
                           op::Discard{part.out.region}, padded, op::Discard{linear.out.region}});
}

void StepCase::normed_products(const Matrix& matrix, bool gated, bool may_round,
                               const NormParams& form, bool norm_bias, Epilogue gate) {
  op::Norm norm = norm_of(input(RowKind::tokens, matrix.columns),
                          vector_beside(matrix, matrix.columns), form, norm_bias);
  norm.out = temporary(matrix.columns);
  const auto product = [&](const Operand& out) {
    return op::Linear{.in = norm.out,
                      .weight = weight(matrix, 1 / std::sqrt(static_cast<float>(matrix.columns))),
                      .bias = weight(vector_beside(matrix, matrix.rows), 1),
                      .out = out,
                      .may_round = may_round};
  };
  const op::Linear first =
      product(gated ? temporary(matrix.rows) : output(RowKind::tokens, matrix.rows));
  op::Linear second = product(output(RowKind::tokens, matrix.rows));
  second.epilogue = gated ? gate : Epilogue::none;
  second.other = gated ? first.out : Operand();
  ops_.insert(ops_.end(), {norm, first, second, op::Discard{norm.out.region}});
  if (gated) ops_.emplace_back(op::Discard{first.out.region});
}

}  // namespace shardfit
