#include "device/step_case.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <limits>
#include <numeric>

#include "device/allowances.h"
#include "device/random_weight.h"
#include "device/reference/steps.h"

namespace shardfit {
namespace {

constexpr double kWrong = std::numeric_limits<double>::infinity();

// For non-finite scores, a device may select any experts as long as they are distinct and valid and
// their weights are NaN. This clears such rows in both results, so that they compare equal.
void excuse_spoilt_choices(const op::Route& route, int64_t rows, RoutedExpert* right,
                           RoutedExpert* given) {
  const int64_t chosen = route.routing.top_k;
  const int64_t held =
      std::min(route.routing.local_experts.end, route.in.width) - route.routing.local_experts.begin;
  for (int64_t row = 0; row < rows; ++row, right += chosen, given += chosen) {
    const auto is_sound = [&](const RoutedExpert& choice) {
      const auto same = [&](const RoutedExpert& other) { return other.expert == choice.expert; };
      const int64_t most = is_elsewhere(choice) ? route.in.width - held : 1;
      return std::isnan(choice.weight) && choice.expert == std::floor(choice.expert) &&
             choice.expert >= RoutedExpert::kRemote && choice.expert < static_cast<float>(held) &&
             std::count_if(given, given + chosen, same) <= most;
    };
    if (!std::isnan(right->weight) || !std::all_of(given, given + chosen, is_sound)) continue;
    std::fill_n(right, chosen, RoutedExpert());
    std::fill_n(given, chosen, RoutedExpert());
  }
}

}  // namespace

// Every second token is an output. If there are several outputs, the logits window skips the first.
StepCase::StepCase(const Setup& setup, Placer place) : place_(std::move(place)), runs_(setup.runs) {
  for (const Run& run : runs_) {
    // The slots deliberately differ from the order of the sequences in the call.
    TokenRecord token{.position = static_cast<int32_t>(run.cached),
                      .page_table = static_cast<int32_t>(pages_.size()),
                      .sequence = static_cast<int32_t>(runs_.size() - first_tokens_.size())};
    first_tokens_.push_back(token);
    for (int64_t i = 0; i < run.tokens; ++i, ++token.position) {
      token.id = static_cast<int32_t>(random_() % kTableRows);
      tokens_.push_back(token);
    }
    pages_.resize(pages_.size() + ceil_div(run.cached + run.tokens, kPageTokens));
  }
  std::iota(pages_.begin(), pages_.end(), 0);
  std::shuffle(pages_.begin(), pages_.end(), random_);
  std::vector<int32_t> outputs;
  for (size_t i = 0; i < tokens_.size(); i += 2) outputs.push_back(static_cast<int32_t>(i));

  const int64_t output_count = std::ssize(outputs);
  launch_ = {std::ssize(tokens_), output_count, {output_count > 1 ? 1 : 0, output_count}};
  regions_ = {.tokens = add(tokens_),
              .outputs = add(outputs),
              .page_tables = add(pages_),
              .workspace = reserve(setup.workspace_bytes)};
  unchecked_.push_back(regions_.workspace);
  setup.add_operations(*this);
}

double StepCase::error_on(Device& device, const Setup& setup) {
  // The seed is fixed, so the same case can be rebuilt for each buffer that must hold it.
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
  return on_host.compare(std::move(expected), std::move(found));
}

// Returns one tolerance per float of the image. `reference` must already have run on the image.
std::vector<float> StepCase::rounding_allowances() const {
  std::vector<float> allowances(image_.size() / sizeof(float));
  const auto allow = [&](const auto* operation) {
    if (operation == nullptr) return;
    allow_for_rounding(*operation, {regions_, launch_},
                       &allowances[operation->out.region.offset / sizeof(float)]);
  };
  for (const Op& operation : ops_) {
    allow(std::get_if<op::Linear>(&operation));
    allow(std::get_if<op::Experts>(&operation));
  }
  return allowances;
}

double StepCase::compare(std::vector<std::byte> expected, std::vector<std::byte> found) const {
  for (const Op& operation : ops_) {
    if (const auto* route = std::get_if<op::Route>(&operation)) {
      const uint64_t offset = route->out.region.offset;
      excuse_spoilt_choices(*route, launch_.count(route->out.rows),
                            reinterpret_cast<RoutedExpert*>(&expected[offset]),
                            reinterpret_cast<RoutedExpert*>(&found[offset]));
    }
  }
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

// A cache line of NaN follows each region, so that a read past the end corrupts the result.
Region StepCase::reserve(uint64_t bytes) {
  constexpr uint64_t kLine = 64;
  const Region region = place_(image_.size(), bytes);
  arrays_.emplace_back(image_.size(), region);
  image_.resize(image_.size() + round_up(bytes, kLine) + kLine, kNanByte);
  return region;
}

Region StepCase::add_bytes(std::span<const std::byte> bytes) {
  const Region region = reserve(bytes.size());
  std::ranges::copy(bytes, &image_[arrays_.back().first]);
  return region;
}

std::vector<float> StepCase::random_floats(int64_t count, float spread) {
  return shardfit::random_floats(count, spread, random_);
}

Operand StepCase::input(RowKind rows, int64_t width) {
  return {add(random_floats(launch_.count(rows) * width, 2)), rows, width};
}

// Outputs start with random data, so that columns which an op must leave alone are checked too.
Operand StepCase::output(RowKind rows, int64_t width) {
  const Operand operand = input(rows, width);
  outputs_.push_back(operand.region);
  return operand;
}

// The final contents of a temporary are not checked.
Operand StepCase::temporary(int64_t width) {
  unchecked_.push_back(reserve(launch_.tokens * width * sizeof(float)));
  return {unchecked_.back(), RowKind::tokens, width};
}

Weight StepCase::weight(const Matrix& matrix, float spread) {
  return {add(random_weight(matrix, spread, random_)), matrix};
}

void StepCase::want_no_outputs() {
  launch_ = {.tokens = launch_.tokens};
}

}  // namespace shardfit
