#include "device/selftest/op_test.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <limits>
#include <numeric>

#include "device/reference/kernels.h"

namespace shardfit {
namespace {

constexpr double kWrong = std::numeric_limits<double>::infinity();

// For non-finite scores, a device may select any experts as long as they are distinct and valid and
// their weights are NaN. This clears such rows in both results, so that they compare equal.
void ignore_non_finite_routing(const op::Route& route, int64_t rows, RoutedExpert* correct,
                               RoutedExpert* actual) {
  const int64_t top_k = route.routing.top_k;
  const int64_t local_experts =
      std::min(route.routing.local_experts.end, route.in.width) - route.routing.local_experts.begin;
  for (int64_t row = 0; row < rows; ++row, correct += top_k, actual += top_k) {
    const auto is_valid = [&](const RoutedExpert& entry) {
      const auto same = [&](const RoutedExpert& other) { return other.expert == entry.expert; };
      const int64_t max_repeats = is_remote(entry) ? route.in.width - local_experts : 1;
      return std::isnan(entry.weight) && entry.expert == std::floor(entry.expert) &&
             entry.expert >= RoutedExpert::kRemote &&
             entry.expert < static_cast<float>(local_experts) &&
             std::count_if(actual, actual + top_k, same) <= max_repeats;
    };
    if (!std::isnan(correct->weight) || !std::all_of(actual, actual + top_k, is_valid)) continue;
    std::fill_n(correct, top_k, RoutedExpert());
    std::fill_n(actual, top_k, RoutedExpert());
  }
}

}  // namespace

// Every second token is an output. If there are several outputs, the logits window skips the first.
OpTest::OpTest(const Setup& setup, PlaceFn place)
    : place_(std::move(place)), sequences_(setup.sequences) {
  for (const SequenceSpan& sequence : sequences_) {
    // The slots deliberately differ from the order of the sequences in the call.
    TokenRecord token{.position = static_cast<int32_t>(sequence.cached),
                      .page_table = static_cast<int32_t>(pages_.size()),
                      .sequence = static_cast<int32_t>(sequences_.size() - first_tokens_.size())};
    first_tokens_.push_back(token);
    for (int64_t i = 0; i < sequence.tokens; ++i, ++token.position) {
      token.id = static_cast<int32_t>(random_() % kVocabSize);
      tokens_.push_back(token);
    }
    pages_.resize(pages_.size() + ceil_div(sequence.cached + sequence.tokens, kPageTokens));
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

double OpTest::error_on(Device& device, const Setup& setup) {
  // The seed is fixed, so the same case can be rebuilt for each buffer that must hold it.
  const auto in = [](Buffer buffer) -> PlaceFn {
    return [buffer](uint64_t offset, uint64_t bytes) { return Region{buffer, offset, bytes}; };
  };
  std::vector<std::byte> expected = OpTest(setup, in({})).image_;
  const OpTest on_host(setup, in(host_buffer(expected.data())));
  for (const Op& operation : on_host.ops_) {
    reference::run(operation, {on_host.regions_, on_host.launch_});
  }

  const PlaceFn allocate_own = [&](uint64_t /*offset*/, uint64_t bytes) {
    return Region{device.allocate(bytes, 0), 0, bytes};
  };
  const Region all = setup.separate_buffers ? Region() : allocate_own(0, expected.size());
  const OpTest tested(setup, setup.separate_buffers ? allocate_own : in(all.buffer));
  const auto arrays =
      setup.separate_buffers ? tested.arrays_ : std::vector{std::pair(uint64_t{0}, all)};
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

double OpTest::compare(std::vector<std::byte> expected, std::vector<std::byte> found) const {
  for (const Op& operation : ops_) {
    if (const auto* route = std::get_if<op::Route>(&operation)) {
      const uint64_t offset = route->out.region.offset;
      ignore_non_finite_routing(*route, launch_.count(route->out.rows),
                                reinterpret_cast<RoutedExpert*>(&expected[offset]),
                                reinterpret_cast<RoutedExpert*>(&found[offset]));
    }
  }
  const auto ignore = [&](const Region& region) {
    std::memcpy(&expected[region.offset], &found[region.offset], region.bytes);
  };
  const std::vector<float> tolerances = quantization_tolerances();
  double worst = 0;
  for (const Region& region : outputs_) {
    const auto* correct = reinterpret_cast<const float*>(&expected[region.offset]);
    const auto* actual = reinterpret_cast<const float*>(&found[region.offset]);
    for (size_t i = 0; i < region.bytes / sizeof(float); ++i) {
      const float allowed = tolerances[region.offset / sizeof(float) + i];
      const double error =
          (std::abs(actual[i] - correct[i]) - allowed) / (1 + std::abs(correct[i]));
      worst = std::isnan(error) ? kWrong : std::max(worst, error);
    }
    ignore(region);
  }
  std::ranges::for_each(unchecked_, ignore);
  return expected == found ? worst : kWrong;
}

// A cache line of NaN follows each region, so that a read past the end corrupts the result.
Region OpTest::reserve(uint64_t bytes) {
  constexpr uint64_t kLine = 64;
  const Region region = place_(image_.size(), bytes);
  arrays_.emplace_back(image_.size(), region);
  image_.resize(image_.size() + round_up(bytes, kLine) + kLine, kNanByte);
  return region;
}

}  // namespace shardfit
