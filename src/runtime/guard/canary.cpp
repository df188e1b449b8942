#include "runtime/guard/canary.h"

#include <fmt/core.h>

#include <bit>
#include <cstring>
#include <utility>

#include "device/blocking.h"
#include "plan/memory/memory_profile.h"

namespace shardfit {
namespace {

// These integers are exact in bf16, and their dot products are exact in f32 in any order.
float small_integer(uint64_t seed, uint64_t index) {
  return static_cast<float>(hash_bits(seed, index) % 31) - 15;
}

/// Returns one element of a test pattern: a normal float (never zero, infinite or NaN) whose bits
/// all vary with the index and the seed. Adding zeros to it is exact.
constexpr float pattern_at(uint64_t seed, uint64_t index) {
  constexpr uint32_t kExponent = 0x7f80'0000;
  const auto bits = static_cast<uint32_t>(hash_bits(seed, index));
  const bool is_normal = (bits & kExponent) != 0 && (bits & kExponent) != kExponent;
  return std::bit_cast<float>(is_normal ? bits : bits ^ 0x4000'0000);
}

}  // namespace

Canary::Canary(Device& device, const DeviceName& name, size_t checksum_count)
    : device_(device), name_(name), host_results_(checksum_count + sizeof(Row) / sizeof(uint64_t)) {
  std::vector<uint16_t> weights(kWidth * kWidth);
  std::vector<float> inputs(kInputs * kWidth);
  for (size_t i = 0; i < inputs.size(); ++i) inputs[i] = small_integer(1, i);
  for (size_t i = 0; i < weights.size(); ++i) {
    const float weight = small_integer(2, i);
    weights[i] = std::bit_cast<uint32_t>(weight) >> 16;
    for (size_t input = 0; input < kInputs; ++input) {
      expected_[input][i / kWidth] += weight * inputs[input * kWidth + i % kWidth];
    }
  }

  const Matrix matrix{Encoding::bf16, kWidth, kWidth};
  constexpr uint64_t kInputBytes = kInputs * sizeof(Row);
  constexpr uint64_t kBufferBytes = kPatternFloats * sizeof(float);
  const uint64_t result_bytes = std::span(host_results_).size_bytes();
  const uint64_t bytes = matrix.bytes() + kInputBytes + 2 * kBufferBytes + aligned(result_bytes);
  const Region all{device.allocate(bytes, 0), 0, bytes};
  const Weight weight{all.part(0, matrix.bytes()), matrix};
  const Operand in{all.part(matrix.bytes(), kInputBytes), RowKind::outputs, kWidth};
  send_buffer_ = all.part(matrix.bytes() + kInputBytes, kBufferBytes);
  receive_buffer_ = all.part(send_buffer_.offset + kBufferBytes, kBufferBytes);
  // The results go last, so that the matmul's output is aligned.
  results_ = all.part(bytes - result_bytes, result_bytes);
  const Operand out{all.part(bytes - sizeof(Row), sizeof(Row)), RowKind::logits, kWidth};

  upload_sync(device, std::span(weights), weight.region);
  upload_sync(device, std::span(inputs), in.region);
  upload_sync(device, std::span(host_results_), results_);
  program_ = device.prepare({op::Linear{.in = in, .weight = weight, .out = out}}, {});
}

Region Canary::write_pattern(uint64_t seed, size_t floats, uint64_t part, uint64_t parts) {
  for (size_t i = 0; i < floats; ++i)
    host_pattern_[i] = (i + seed) % parts == part ? pattern_at(seed, i) : 0;
  upload_sync(device_, std::span(host_pattern_).first(floats), send_buffer_);
  return send_buffer_.part(0, floats * sizeof(float));
}

bool Canary::has_pattern(uint64_t seed, size_t floats) {
  download_sync(device_, receive_buffer_, std::span(host_pattern_).first(floats));
  for (size_t i = 0; i < floats; ++i) {
    if (host_pattern_[i] != pattern_at(seed, i)) return false;
  }
  return true;
}

void Canary::add_checksum(const Region& region, uint64_t serial, size_t index) {
  device_.add_checksum(region, 2 * serial + 1,
                       results_.part(index * sizeof(uint64_t), sizeof(uint64_t)));
}

void Canary::run_check(FaultCollector& findings) {
  const int64_t input = std::exchange(next_input_, (next_input_ + 1) % kInputs);
  device_.run(*program_, {1, kInputs, {input, input + 1}});
  download_sync(device_, results_, std::span(host_results_));
  Row result;
  std::memcpy(result.data(), std::as_bytes(std::span(host_results_)).last(sizeof(Row)).data(),
              sizeof(Row));
  if (result == expected_[input]) return;
  findings.add(miscompute(name_.text()),
               fmt::format("{} gives a wrong answer to a known matmul", name_.text()));
}

void add_bad_link(FaultCollector& findings, const DeviceName& from, const DeviceName& to,
                  std::string_view what) {
  findings.add(
      bad_link(from.text(), to.text()),
      fmt::format("the link from {} to {} has corrupted {}", from.text(), to.text(), what));
}

}  // namespace shardfit
