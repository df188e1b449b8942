#include "device/step_case.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <limits>
#include <numeric>

#include "device/random_weight.h"
#include "device/reference/steps.h"

namespace shardfit {
namespace {

constexpr int64_t kTableRows = 11;
constexpr std::byte kNanByte{0xff};
constexpr double kWrong = std::numeric_limits<double>::infinity();

}  // namespace

// Every other token is an output, and the window of logits leaves out the first of several.
StepCase::StepCase(const Setup& setup, Placer place) : place_(std::move(place)), runs_(setup.runs) {
  std::vector<TokenRecord> tokens;
  for (const Run& run : runs_) {
    for (int64_t i = 0; i < run.tokens; ++i) {
      tokens.push_back({static_cast<int32_t>(random_() % kTableRows),
                        static_cast<int32_t>(run.cached + i), static_cast<int32_t>(pages_.size())});
    }
    pages_.resize(pages_.size() + ceil_div(run.cached + run.tokens, kPageTokens));
  }
  std::iota(pages_.begin(), pages_.end(), 0);
  std::shuffle(pages_.begin(), pages_.end(), random_);
  std::vector<int32_t> outputs;
  for (size_t i = 0; i < tokens.size(); i += 2) outputs.push_back(static_cast<int32_t>(i));

  const int64_t output_count = std::ssize(outputs);
  launch_ = {std::ssize(tokens), output_count, {output_count > 1 ? 1 : 0, output_count}};
  regions_ = {.tokens = add(tokens),
              .outputs = add(outputs),
              .page_tables = add(pages_),
              .workspace = reserve(setup.workspace_bytes)};
  unchecked_.push_back(regions_.workspace);
  setup.add_operations(*this);
}

double StepCase::error_on(Device& device, const Setup& setup) {
  // The same seed builds the same case for each place that it must lie in.
  const auto in = [](Buffer buffer) -> Placer {
    return [buffer](uint64_t offset, uint64_t bytes) { return Region{buffer, offset, bytes}; };
  };
  std::vector<std::byte> expected = StepCase(setup, in({})).image_;
  const StepCase on_host(setup, in(host_buffer(expected.data())));
  for (const Op& operation : on_host.ops_) {
    reference::run(operation, {on_host.regions_, on_host.launch_});
  }

  const Placer alone = [&](uint64_t /*offset*/, uint64_t bytes) {
    return Region{device.allocate(bytes, 0), 0, bytes};
  };
  const Region all = setup.apart ? Region() : alone(0, expected.size());
  const StepCase tested(setup, setup.apart ? alone : in(all.buffer));
  const auto arrays = setup.apart ? tested.arrays_ : std::vector{std::pair(uint64_t{0}, all)};
  const std::unique_ptr<Program> program = device.prepare(tested.ops_, tested.regions_);
  std::vector<std::byte> found = tested.image_;
  for (const auto& [offset, region] : arrays) {
    device.upload(std::span(tested.image_).subspan(offset, region.bytes), region);
  }
  device.run(*program, tested.launch_);
  for (const auto& [offset, region] : arrays) {
    device.download(region, std::span(found).subspan(offset, region.bytes));
  }
  device.record(Queue::compute).wait();
  return on_host.compare(std::move(expected), found);
}

// One for each float of the image, once `reference` has run on it. Rounding moves each input by at
// most 1/254 of its token's largest, and these errors are independent and even, so a product's has
// a deviation of at most that times the weight row's norm, over the root of 3. This is 7 of them.
std::vector<float> StepCase::rounding_allowances() const {
  std::vector<float> allowances(image_.size() / sizeof(float));
  for (const Op& operation : ops_) {
    const auto* linear = std::get_if<op::Linear>(&operation);
    if (linear == nullptr || !linear->may_round) continue;
    const Matrix& matrix = linear->weight.matrix;
    if (!is_quantized(matrix.encoding)) continue;
    std::vector<float> norms(matrix.rows);
    std::vector<float> weights(matrix.columns);
    for (int64_t row = 0; row < matrix.rows; ++row) {
      decode_tile(matrix, host_address(linear->weight.region), {row, row + 1}, {0, matrix.columns},
                  weights.data());
      norms[row] =
          std::sqrt(std::inner_product(weights.begin(), weights.end(), weights.begin(), 0.0F));
    }
    for (int64_t token = 0; token < launch_.count(linear->out.rows); ++token) {
      const float* in = host_row(linear->in, launch_.first_input_row(*linear) + token);
      const auto [least, most] = std::minmax_element(in, in + matrix.columns);
      const int64_t first = token * linear->out.width + linear->first_column;
      for (int64_t row = 0; row < matrix.rows; ++row) {
        const bool gated = linear->epilogue == Epilogue::silu_gate;
        const float gate = gated ? std::abs(host_row(linear->other, 0)[first + row]) : 1;
        allowances[linear->out.region.offset / sizeof(float) + first + row] =
            4 * std::max(-*least, *most) / 254 * norms[row] * gate;
      }
    }
  }
  return allowances;
}

double StepCase::compare(std::vector<std::byte> expected,
                         const std::vector<std::byte>& found) const {
  const auto excuse = [&](const Region& region) {
    std::memcpy(&expected[region.offset], &found[region.offset], region.bytes);
  };
  const std::vector<float> allowances = rounding_allowances();
  double worst = 0;
  for (const Region& region : outputs_) {
    const auto* right = reinterpret_cast<const float*>(&expected[region.offset]);
    const auto* given = reinterpret_cast<const float*>(&found[region.offset]);
    for (size_t i = 0; i < region.bytes / sizeof(float); ++i) {
      const float allowed = allowances[region.offset / sizeof(float) + i];
      const double error = (std::abs(given[i] - right[i]) - allowed) / (1 + std::abs(right[i]));
      worst = std::isnan(error) ? kWrong : std::max(worst, error);
    }
    excuse(region);
  }
  std::ranges::for_each(unchecked_, excuse);
  return expected == found ? worst : kWrong;
}

// A line of NaN follows each region, to spoil a read past its end.
Region StepCase::reserve(uint64_t bytes) {
  constexpr uint64_t kLine = 64;
  const Region region = place_(image_.size(), bytes);
  arrays_.emplace_back(image_.size(), region);
  image_.resize(image_.size() + round_up(bytes, kLine) + kLine, kNanByte);
  return region;
}

template <typename T>
Region StepCase::add(const std::vector<T>& values) {
  const Region region = reserve(values.size() * sizeof(T));
  std::memcpy(&image_[arrays_.back().first], values.data(), region.bytes);
  return region;
}

std::vector<float> StepCase::random_floats(int64_t count, float spread) {
  return shardfit::random_floats(count, spread, random_);
}

Operand StepCase::input(Rows rows, int64_t width) {
  return {add(random_floats(launch_.count(rows) * width, 2)), rows, width};
}

// Filled, so that columns which an operation must leave alone are compared too.
Operand StepCase::output(Rows rows, int64_t width) {
  const Operand operand = input(rows, width);
  outputs_.push_back(operand.region);
  return operand;
}

// What it holds in the end is the device's own business.
Operand StepCase::temporary(int64_t width) {
  unchecked_.push_back(reserve(launch_.tokens * width * sizeof(float)));
  return {unchecked_.back(), Rows::tokens, width};
}

Weight StepCase::weight(const Matrix& matrix, float spread) {
  return {add(random_weight(matrix, spread, random_)), matrix};
}

void StepCase::embed(Encoding encoding, int64_t width, bool gathered) {
  embed({encoding, 0, width}, gathered);
}

void StepCase::embed(Matrix table, bool gathered) {
  table.rows = gathered ? launch_.tokens : kTableRows;
  ops_.emplace_back(op::Embed{weight(table, 1), gathered, output(Rows::tokens, table.columns)});
}

void StepCase::norm(Encoding encoding, int64_t width, int64_t runs_in_row) {
  ops_.emplace_back(op::Norm{input(Rows::tokens, width * runs_in_row),
                             weight({encoding, 1, width}, 2), 1e-2F,
                             output(Rows::tokens, width * runs_in_row)});
}

void StepCase::linear(const Matrix& matrix, Epilogue epilogue, bool bias, Rows rows,
                      bool may_round) {
  constexpr int64_t kMargin = 3;
  const int64_t width = matrix.rows + 2 * kMargin;
  op::Linear linear{.in = input(rows == Rows::logits ? Rows::outputs : rows, matrix.columns),
                    .weight = weight(matrix, 2 / std::sqrt(static_cast<float>(matrix.columns))),
                    .first_column = kMargin,
                    .epilogue = epilogue,
                    .other = input(rows, width),
                    .out = output(rows, width),
                    .may_round = may_round};
  const Encoding plain = is_quantized(matrix.encoding) ? Encoding::bf16 : matrix.encoding;
  if (bias) linear.bias = weight({plain, 1, matrix.rows}, 1);
  ops_.emplace_back(linear);
}

void StepCase::round(const InputRounding& rounding, int64_t width) {
  op::Round round{
      .in = input(Rows::tokens, width), .rounding = rounding, .out = output(Rows::tokens, width)};
  if (rounding.scope == InputRounding::Scope::fixed) {
    const auto number = [&](float value) {
      return Weight{add(std::vector{value}), {Encoding::f32, 1, 1}};
    };
    // Small enough that some values are clamped.
    round.scale = number(rounding.codes == InputRounding::Codes::int8 ? 0.013F : 0.004F);
    if (!rounding.symmetric) round.zero_point = number(-20);
  }
  ops_.emplace_back(round);
}

void StepCase::rope(int64_t head_dim, int64_t heads) {
  regions_.angles = input(Rows::tokens, head_dim).region;
  ops_.emplace_back(op::Rope{input(Rows::tokens, heads * head_dim), head_dim,
                             output(Rows::tokens, heads * head_dim)});
}

void StepCase::attention(const KvLayout& layout, int64_t group, int64_t window, bool rotated) {
  const Region cache = reserve(pages_.size() * layout.page_bytes());
  unchecked_.push_back(cache);
  const int32_t* table = pages_.data();
  for (const Run& run : runs_) {
    for (int64_t position = 0; position < run.cached; ++position) {
      for (int64_t head = 0; head < layout.heads; ++head) {
        const std::vector<float> pair = random_floats(2 * layout.head_dim, 2);
        const uint64_t offset = layout.head_offset(table[position / kPageTokens], head);
        store_kv(layout, &image_[arrays_.back().first + offset], position % kPageTokens,
                 pair.data(), &pair[layout.head_dim]);
      }
    }
    table += ceil_div(run.cached + run.tokens, kPageTokens);
  }
  const int64_t width = layout.heads * layout.head_dim;
  const float scale = 2 / std::sqrt(static_cast<float>(layout.head_dim));
  op::Attention attention{input(Rows::tokens, width * group),
                          input(Rows::tokens, width),
                          input(Rows::tokens, width),
                          cache,
                          layout,
                          window,
                          scale,
                          output(Rows::tokens, width * group)};
  if (!rotated) {
    ops_.emplace_back(attention);
    return;
  }
  regions_.angles = add(random_floats(launch_.tokens * layout.head_dim, 1));
  for (Operand* turned : {&attention.queries, &attention.keys}) {
    const op::Rope rope{*turned, layout.head_dim, temporary(turned->width)};
    ops_.emplace_back(rope);
    *turned = rope.out;
  }
  ops_.insert(ops_.end(), {attention, op::Discard{attention.keys.region}});
}

void StepCase::combine(Epilogue epilogue, int64_t width) {
  // Gates far from zero reach both ends of the exponential's range.
  const Operand other{add(random_floats(launch_.tokens * width, 120)), Rows::tokens, width};
  ops_.emplace_back(
      op::Combine{epilogue, other, input(Rows::tokens, width), output(Rows::tokens, width)});
}

void StepCase::select(int64_t width) {
  ops_.emplace_back(op::Select{input(Rows::tokens, width), output(Rows::outputs, width)});
}

void StepCase::normed_products(const Matrix& matrix, bool gated, bool may_round) {
  const Encoding plain = is_quantized(matrix.encoding) ? Encoding::bf16 : matrix.encoding;
  const op::Norm norm{input(Rows::tokens, matrix.columns), weight({plain, 1, matrix.columns}, 2),
                      1e-2F, temporary(matrix.columns)};
  const auto product = [&](const Operand& out) {
    return op::Linear{.in = norm.out,
                      .weight = weight(matrix, 1 / std::sqrt(static_cast<float>(matrix.columns))),
                      .bias = weight({plain, 1, matrix.rows}, 1),
                      .out = out,
                      .may_round = may_round};
  };
  const op::Linear first =
      product(gated ? temporary(matrix.rows) : output(Rows::tokens, matrix.rows));
  op::Linear second = product(output(Rows::tokens, matrix.rows));
  second.epilogue = gated ? Epilogue::silu_gate : Epilogue::none;
  second.other = gated ? first.out : Operand();
  ops_.insert(ops_.end(), {norm, first, second, op::Discard{norm.out.region}});
  if (gated) ops_.emplace_back(op::Discard{first.out.region});
}

}  // namespace shardfit
