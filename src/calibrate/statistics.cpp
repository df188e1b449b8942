#include "calibrate/statistics.h"

#include <algorithm>
#include <cmath>

#include "base/error.h"
#include "health/replay.h"
#include "quant/cpu_workspace.h"
#include "quant/gpu_workspace.h"

namespace shardfit {
namespace {

// The Hessian is computed in panels of columns, and each panel only down to the diagonal.
int64_t panel_of(int64_t width) {
  return std::min(width, round_up<int64_t>(ceil_div<int64_t>(width, 16), 96));
}

struct Sizes {
  Sizes(int64_t width, int64_t tokens, DeviceKind kind, int threads)
      : inputs(aligned(width * tokens * sizeof(float))),
        products(aligned(width * panel_of(width) * sizeof(float))),
        workspace(kind == DeviceKind::cuda
                      ? gpu::matmul_workspace_bytes(width, {Encoding::f32, panel_of(width), tokens},
                                                    false)
                      : threads * cpu::thread_workspace_bytes(width, tokens, 0, 0)) {}

  uint64_t total() const { return inputs + products + workspace; }

  uint64_t inputs;
  uint64_t products;
  uint64_t workspace;
};

}  // namespace

std::pair<uint64_t, uint64_t> Observer::bytes_for(int64_t width, const Strides& strides,
                                                  DeviceKind kind, int threads) {
  const Sizes sizes(width, strides.hessian_tokens, kind, threads);
  return {width * width * sizeof(float) +
              (kind == DeviceKind::cuda ? sizes.inputs + sizes.products : 0),
          sizes.total()};
}

Observer::Observer(int64_t width, bool wants_hessian, const Crew& crew)
    : width_(width), crew_(crew), sums_{0, std::vector<float>(width), std::vector<float>(width)} {
  if (!wants_hessian) return;
  const int64_t tokens = crew.strides.hessian_tokens;
  const Sizes sizes(width, tokens, crew.device.kind, crew.pool.size());
  device_ = crew.opener.open(crew.device);
  const Region all{device_->allocate(sizes.total(), 0), 0, sizes.total()};
  inputs_ = all.part(0, sizes.inputs);
  products_ = all.part(sizes.inputs, sizes.products);
  waiting_ = to_device_.emplace(*device_, crew.device.is_host()).open(inputs_, width * tokens);
  from_device_.emplace(*device_, crew.device.is_host());
  for (int64_t first = 0; first < width; first += panel_of(width)) {
    const Matrix panel{Encoding::f32, std::min(panel_of(width), width - first), tokens};
    const op::Linear product{
        .in = {inputs_, RowKind::tokens, tokens},
        .weight = {inputs_.part(first * panel.row_bytes(), panel.bytes()), panel},
        .out = {products_, RowKind::tokens, panel.rows}};
    panels_.push_back(device_->prepare(
        {product}, {.workspace = all.part(sizes.inputs + sizes.products, sizes.workspace)}));
  }
}

void Observer::add(std::span<const float> rows, std::span<const float> weights) {
  constexpr int64_t kLine = 16;
  const int64_t stride = crew_.strides.hessian_tokens;
  while (!weights.empty()) {
    const int64_t count = std::min(std::ssize(weights), stride - waiting_tokens_);
    crew_.share(width_, kLine, [&](Range inputs) {
      float* const largest = sums_.largest.data();
      float* const squares = sums_.squares.data();
      for (int64_t token = 0; token < count; ++token) {
        const float* row = &rows[token * width_];
        for (int64_t i = inputs.begin; i < inputs.end; ++i) {
          largest[i] = std::max(largest[i], std::abs(row[i]));
          squares[i] += row[i] * row[i];
        }
      }
      if (!device_) return;
      for (int64_t i = inputs.begin; i < inputs.end; ++i) {
        float* to = &waiting_[i * stride + waiting_tokens_];
        for (int64_t token = 0; token < count; ++token)
          to[token] = rows[token * width_ + i] * weights[token];
      }
    });
    sums_.tokens += count;
    rows = rows.subspan(count * width_);
    weights = weights.subspan(count);
    if (device_ && (waiting_tokens_ += count) == stride) multiply();
  }
}

void Observer::multiply() {
  square_.resize(width_ * width_);
  if (waiting_tokens_ == 0) return;
  const int64_t stride = crew_.strides.hessian_tokens;
  for (int64_t i = 0; i < width_; ++i) {
    std::fill_n(&waiting_[i * stride] + waiting_tokens_, stride - waiting_tokens_, 0.0F);
  }
  waiting_tokens_ = 0;
  to_device_->send(inputs_);
  for (size_t index = 0; index < panels_.size(); ++index) {
    const int64_t first = static_cast<int64_t>(index) * panel_of(width_);
    const int64_t columns = std::min(panel_of(width_), width_ - first);
    const int64_t rows = first + columns;
    device_->run(*panels_[index], {rows});
    const std::span<const float> product = from_device_->fetch(products_, rows * columns);
    crew_.share(rows, 1, [&](Range some) {
      for (int64_t row = some.begin; row < some.end; ++row) {
        const std::span<float> sums = std::span(square_).subspan(row * width_ + first, columns);
        add_floats(sums.data(), &product[row * columns], sums);
      }
    });
  }
}

Statistics Observer::finish(const std::string& layer) {
  Statistics all =
      std::exchange(sums_, {0, std::vector<float>(width_), std::vector<float>(width_)});
  // There is no max-reduce, so each rank puts its maxima and token count in its own slice of a sum.
  std::vector<float> apart(crew_.ranks.size() * (width_ + 1));
  const auto own = apart.begin() + crew_.ranks.rank() * (width_ + 1);
  *std::ranges::copy(all.largest, own).out = static_cast<float>(std::exchange(all.tokens, 0));
  crew_.add_up(apart);
  for (auto rank = apart.begin(); rank != apart.end(); rank += width_ + 1) {
    for (int64_t i = 0; i < width_; ++i) all.largest[i] = std::max(all.largest[i], rank[i]);
    all.tokens += static_cast<int64_t>(rank[width_]);
  }
  crew_.add_up(all.squares);
  if (!is_finite(all.squares)) {
    fail<CheckError>(
        "the inputs of {} are not finite, or too large to square: the model overflows "
        "on the calibration data",
        layer);
  }
  if (!device_ || all.tokens == 0) return all;
  multiply();
  crew_.add_up(square_);
  all.hessian.emplace(std::exchange(square_, {}), width_, all.tokens);
  return all;
}

}  // namespace shardfit
