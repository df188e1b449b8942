#include "compress/calibration/statistics.h"

#include <algorithm>
#include <cmath>

#include "base/error.h"
#include "health/replay.h"
#include "quant/cpu_workspace.h"
#include "quant/gpu_workspace.h"

namespace shardfit {
namespace {

// The Hessian is computed in panels of columns, and each panel only down to the diagonal.
int64_t panel_width(int64_t width) {
  return std::min(width, round_up<int64_t>(ceil_div<int64_t>(width, 16), 96));
}

struct ObserverBufferSizes {
  ObserverBufferSizes(int64_t width, int64_t tokens, DeviceKind kind, int threads)
      : inputs(aligned(width * tokens * sizeof(float))),
        outputs(aligned(width * panel_width(width) * sizeof(float))),
        workspace(kind == DeviceKind::cuda
                      ? gpu::matmul_workspace_bytes(
                            width, {Encoding::f32, panel_width(width), tokens}, false)
                      : threads * cpu::kPanelFloats * sizeof(float)) {}

  uint64_t total() const { return inputs + outputs + workspace; }

  uint64_t inputs;
  uint64_t outputs;
  uint64_t workspace;
};

}  // namespace

std::pair<uint64_t, uint64_t> InputObserver::bytes_for(int64_t width, const BatchSizes& batch_sizes,
                                                       DeviceKind kind, int threads) {
  const ObserverBufferSizes sizes(width, batch_sizes.hessian_tokens, kind, threads);
  return {
      width * width * sizeof(float) + (kind == DeviceKind::cuda ? sizes.inputs + sizes.outputs : 0),
      sizes.total()};
}

InputObserver::InputObserver(int64_t width, bool wants_hessian, const CalibrationContext& ctx)
    : width_(width), ctx_(ctx), sums_{0, std::vector<float>(width), std::vector<float>(width)} {
  if (!wants_hessian) return;
  const int64_t tokens = ctx.batch_sizes.hessian_tokens;
  const ObserverBufferSizes sizes(width, tokens, ctx.device.kind, ctx.pool.size());
  device_ = ctx.opener.open(ctx.device);
  const Region all{device_->allocate(sizes.total(), 0), 0, sizes.total()};
  inputs_ = all.part(0, sizes.inputs);
  outputs_ = all.part(sizes.inputs, sizes.outputs);
  pending_ =
      to_device_.emplace(*device_, ctx.device.is_host()).write_buffer(inputs_, width * tokens);
  from_device_.emplace(*device_, ctx.device.is_host());
  for (int64_t first = 0; first < width; first += panel_width(width)) {
    const int64_t columns = std::min(panel_width(width), width - first);
    const op::Gemm matmul{
        .left = {inputs_, tokens},
        .right = op::StridedMatrix{inputs_.words_from(first * tokens), tokens}.transpose(),
        .out = {outputs_, columns},
        .m = first + columns,
        .n = columns,
        .k = tokens,
        .quantize_activations = ctx.quantize_activations};
    panels_.push_back(device_->prepare(
        {matmul}, {.workspace = all.part(sizes.inputs + sizes.outputs, sizes.workspace)}));
  }
}

void InputObserver::add(std::span<const float> rows, std::span<const float> weights) {
  constexpr int64_t kLine = 16;
  const int64_t stride = ctx_.batch_sizes.hessian_tokens;
  while (!weights.empty()) {
    const int64_t count = std::min(std::ssize(weights), stride - pending_tokens_);
    ctx_.parallel_ranges(width_, kLine, [&](Range inputs) {
      float* const absmax = sums_.absmax.data();
      float* const sum_squares = sums_.sum_squares.data();
      for (int64_t token = 0; token < count; ++token) {
        const float* row = &rows[token * width_];
        for (int64_t i = inputs.begin; i < inputs.end; ++i) {
          absmax[i] = std::max(absmax[i], std::abs(row[i]));
          sum_squares[i] += row[i] * row[i];
        }
      }
      if (!device_) return;
      for (int64_t i = inputs.begin; i < inputs.end; ++i) {
        float* to = &pending_[i * stride + pending_tokens_];
        for (int64_t token = 0; token < count; ++token)
          to[token] = rows[token * width_ + i] * weights[token];
      }
    });
    sums_.tokens += count;
    rows = rows.subspan(count * width_);
    weights = weights.subspan(count);
    if (device_ && (pending_tokens_ += count) == stride) accumulate_hessian();
  }
}

void InputObserver::accumulate_hessian() {
  hessian_sum_.resize(width_ * width_);
  if (pending_tokens_ == 0) return;
  const int64_t stride = ctx_.batch_sizes.hessian_tokens;
  for (int64_t i = 0; i < width_; ++i) {
    std::fill_n(&pending_[i * stride] + pending_tokens_, stride - pending_tokens_, 0.0F);
  }
  pending_tokens_ = 0;
  to_device_->upload(inputs_);
  for (size_t index = 0; index < panels_.size(); ++index) {
    const int64_t first = static_cast<int64_t>(index) * panel_width(width_);
    const int64_t columns = std::min(panel_width(width_), width_ - first);
    const int64_t rows = first + columns;
    device_->run(*panels_[index], {});
    const std::span<const float> panel_sums = from_device_->download(outputs_, rows * columns);
    ctx_.parallel_ranges(rows, 1, [&](Range some) {
      for (int64_t row = some.begin; row < some.end; ++row) {
        const std::span<float> sums =
            std::span(hessian_sum_).subspan(row * width_ + first, columns);
        add_floats(sums.data(), &panel_sums[row * columns], sums);
      }
    });
  }
}

InputStatistics InputObserver::finish(const std::string& layer) {
  InputStatistics all =
      std::exchange(sums_, {0, std::vector<float>(width_), std::vector<float>(width_)});
  // There is no max-reduce, so each rank puts its maxima and token count in its own slice of a sum.
  std::vector<float> per_rank(ctx_.ranks.size() * (width_ + 1));
  const auto own = per_rank.begin() + ctx_.ranks.rank() * (width_ + 1);
  *std::ranges::copy(all.absmax, own).out = static_cast<float>(std::exchange(all.tokens, 0));
  ctx_.all_reduce(per_rank);
  for (auto rank = per_rank.begin(); rank != per_rank.end(); rank += width_ + 1) {
    for (int64_t i = 0; i < width_; ++i) all.absmax[i] = std::max(all.absmax[i], rank[i]);
    all.tokens += static_cast<int64_t>(rank[width_]);
  }
  ctx_.all_reduce(all.sum_squares);
  if (!is_finite(all.sum_squares)) {
    fail<CheckError>(
        "the inputs of {} are not finite, or too large to square: the model overflows "
        "on the calibration data",
        layer);
  }
  if (!device_ || all.tokens == 0) return all;
  accumulate_hessian();
  ctx_.all_reduce(hessian_sum_);
  all.hessian.emplace(std::exchange(hessian_sum_, {}), width_, all.tokens);
  return all;
}

}  // namespace shardfit
