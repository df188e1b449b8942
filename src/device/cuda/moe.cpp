// Runs the experts of an MoE layer on a GPU.

#include <algorithm>
#include <map>
#include <utility>

#include "base/error.h"
#include "device/cuda/launcher.h"
#include "quant/gpu_workspace.h"

namespace shardfit::cuda {
namespace {

using Projection = op::MoeFfn::Projection;

Region take_front(Region& rest, uint64_t bytes) {
  const Region first = rest.part(0, bytes);
  rest = rest.part(bytes, rest.bytes - bytes);
  return first;
}

/// The kernels read the routed experts and their slots on the GPU. Each (token, expert) pair reads
/// its expert's weights separately.
class GpuRoutedMoe {
 public:
  GpuRoutedMoe(const Launcher& launcher, const op::MoeFfn& moe)
      : launcher_(launcher), moe_(moe), buffers_(moe.shape()) {
    Region rest = aligned(launcher.regions.workspace);
    capacity_ = static_cast<int64_t>(rest.bytes / buffers_.bytes());
    intermediate_ = address<float>(take_front(rest, capacity_ * buffers_.intermediate));
    ups_ = address<float>(take_front(rest, capacity_ * buffers_.ups));
    quantized_ = address<float>(take_front(rest, capacity_ * buffers_.quantized));
    permuted_ = address<float>(rest);
  }

  void launch() const {
    const int64_t tokens = launcher_.rows(moe_.out);
    const int top_k = as_int(moe_.top_k());
    for (int64_t first = 0; first < tokens; first += capacity_) {
      ExpertRoutes routes{address<RoutedExpert>(moe_.routed.region) + first * top_k,
                          moe_.slots.bytes == 0 ? nullptr : address<int32_t>(moe_.slots),
                          as_int(std::min(capacity_, tokens - first) * top_k), top_k};
      launch_gate_up(floats(moe_.in) + first * moe_.in.width, routes);
      routes.outputs_per_input = 1;
      float* out = floats(moe_.out) + first * moe_.out.width;
      launcher_.launch(prepare(moe_.down, intermediate_, routes, out, moe_.in.width));
    }
  }

 private:
  static call::Gemv::Part part_of(const Projection& projection, float* out, int64_t width) {
    return {packed(projection.weight),
            {.bias = packed(projection.bias), .out = out, .stride = width}};
  }

  void launch_gate_up(const float* in, const ExpertRoutes& routes) const {
    const int64_t width = moe_.down.weight.matrix.columns;
    call::Gemv gate = prepare(moe_.gate, in, routes, intermediate_, width);
    if (moe_.up && buffers_.ups > 0) {
      launcher_.launch(gate);
      launcher_.launch(prepare(*moe_.up, in, routes, ups_, width));
      launcher_.launch(
          call::Glu{intermediate_, ups_, 1, routes.count * width, moe_.gating, intermediate_});
      return;
    }
    gate.gate = Epilogue::silu_gate;
    gate.glu = moe_.gating;
    if (moe_.up) gate.parts[gate.part_count++] = part_of(*moe_.up, intermediate_, width);
    launcher_.launch(gate);
  }

  /// Queues any fake quantization and permutation of the input, and returns the GEMV to launch
  /// next.
  call::Gemv prepare(const Projection& projection, const float* in, ExpertRoutes routes, float* out,
                     int64_t width) const {
    const Matrix& matrix = projection.weight.matrix;
    if (projection.input_quant) {
      launcher_.launch(call::FakeQuant{.in = in,
                                       .rows = routes.count,
                                       .width = as_int(matrix.columns),
                                       .quant = *projection.input_quant,
                                       .scale = packed(projection.scale),
                                       .zero_point = packed(projection.zero_point),
                                       .out = quantized_,
                                       .routes = routes});
      in = quantized_;
      routes.outputs_per_input = 1;
    }
    if (matrix.scaling.act_order) {
      launcher_.launch(
          call::PermuteColumns{in, packed(projection.weight), routes.count, permuted_, routes});
      in = permuted_;
      routes.outputs_per_input = 1;
    }
    return {.in = in,
            .rows = 1,
            .routes = routes,
            .part_count = 1,
            .parts = {part_of(projection, out, width)}};
  }

  const Launcher& launcher_;
  const op::MoeFfn& moe_;
  gpu::RoutedMoeBuffers buffers_;
  int64_t capacity_ = 0;  // In tokens.
  float* intermediate_ = nullptr;
  float* ups_ = nullptr;
  float* quantized_ = nullptr;
  float* permuted_ = nullptr;
};

/// Sorts the (token, expert) pairs by expert on the host, and runs each expert's rows as ordinary
/// linear layers.
class HostSortedMoe {
 public:
  HostSortedMoe(const Launcher& launcher, const op::MoeFfn& moe)
      : launcher_(launcher), moe_(moe), shape_(moe.shape()) {
    Region rest = aligned(launcher.regions.workspace);
    capacity_ = rows_that_fit(rest.bytes);
    const gpu::SortedMoeBuffers buffers(shape_, capacity_);
    indices_ = take_front(rest, buffers.indices);
    hidden_ = take_front(rest, buffers.hidden);
    gates_ = take_front(rest, moe.up ? buffers.intermediate : 2 * buffers.intermediate);
    ups_ = take_front(rest, moe.up ? buffers.intermediate : 0);
    intermediate_ = take_front(rest, buffers.intermediate);
    quantized_ = take_front(rest, buffers.quantized);
    linear_regions_.workspace = rest;
  }

  // Experts with few rows share a batch, so the kernels around their matmuls launch only once.
  void launch() const {
    Batch batch;
    for (const auto& [slot, assignments] : assignments_by_slot()) {
      for (std::span rest(assignments); !rest.empty();) {
        const int64_t count = std::min(std::ssize(rest), capacity_);
        if (batch.rows() + count > capacity_) launch(std::exchange(batch, {}));
        batch.groups.push_back({slot, {batch.rows(), batch.rows() + count}});
        batch.assignments.insert(batch.assignments.end(), rest.begin(), rest.begin() + count);
        rest = rest.subspan(count);
      }
    }
    if (batch.rows() > 0) launch(batch);
  }

 private:
  struct Group {
    int32_t slot = 0;
    Range rows;
  };
  struct Batch {
    int64_t rows() const { return std::ssize(assignments); }

    std::vector<int32_t> assignments;  ///< For each row, the index of its (token, expert) pair.
    std::vector<Group> groups;
  };

  int64_t rows_that_fit(uint64_t bytes) const {
    const int64_t tokens = launcher_.rows(moe_.out);
    for (int64_t rows = tokens * shape_.top_k; rows > 0;
         rows = std::max(rows / 2, rows > tokens ? tokens : 0)) {
      if (gpu::sorted_workspace_bytes(shape_, rows) <= bytes) return rows;
    }
    fail("the plan's gpu_workspace_bytes is too small for the experts; plan again");
  }

  template <typename T>
  std::vector<T> fetch(const Region& region, size_t count) const {
    std::vector<T> values(count);
    launcher_.stream.receive(address(region), std::as_writable_bytes(std::span(values)));
    return values;
  }

  std::map<int32_t, std::vector<int32_t>> assignments_by_slot() const {
    const auto assignments =
        fetch<RoutedExpert>(moe_.routed.region, launcher_.rows(moe_.out) * shape_.top_k);
    const auto slots = fetch<int32_t>(moe_.slots, moe_.slots.bytes / sizeof(int32_t));
    const ExpertRoutes routes{assignments.data(), slots.empty() ? nullptr : slots.data()};
    std::map<int32_t, std::vector<int32_t>> sorted;
    for (int32_t i = 0; i < std::ssize(assignments); ++i) {
      if (const int slot = routes.slot(i); slot >= 0) sorted[slot].push_back(i);
    }
    return sorted;
  }

  void launch(const Batch& batch) const {
    launcher_.stream.send(std::as_bytes(std::span(batch.assignments)), address(indices_));
    const auto* indices = address<int32_t>(indices_);
    const int rows = as_int(batch.rows());
    const int width = as_int(moe_.in.width);
    launcher_.launch(call::GatherRows{floats(moe_.in), indices, as_int(shape_.top_k), false, rows,
                                      width, address<float>(hidden_)});
    for (const Group& group : batch.groups) {
      std::vector<Op> ops;
      add_linear(moe_.gate, group, hidden_, gates_, ops);
      if (moe_.up) add_linear(*moe_.up, group, hidden_, ups_, ops);
      launch(ops, group);
    }
    const auto* gates = address<float>(gates_);
    launcher_.launch(call::Glu{gates, moe_.up ? address<float>(ups_) : gates + 1, moe_.up ? 1 : 2,
                               rows * shape_.down.columns, moe_.gating,
                               address<float>(intermediate_)});
    for (const Group& group : batch.groups) {
      std::vector<Op> ops;
      add_linear(moe_.down, group, intermediate_, hidden_, ops);
      launch(ops, group);
    }
    launcher_.launch(
        call::GatherRows{address<float>(hidden_), indices, 1, true, rows, width, floats(moe_.out)});
  }

  void add_linear(const Projection& projection, const Group& group, const Region& from,
                  const Region& to, std::vector<Op>& ops) const {
    const auto group_rows = [&](const Region& array, int64_t width) {
      const uint64_t row_bytes = width * sizeof(float);
      return Operand{array.part(group.rows.begin * row_bytes, group.rows.size() * row_bytes),
                     RowKind::tokens, width};
    };
    const Matrix& matrix = projection.weight.matrix;
    Operand in = group_rows(from, matrix.columns);
    if (const auto fake_quant =
            projection.fake_quant(group.slot, in, group_rows(quantized_, matrix.columns))) {
      ops.emplace_back(*fake_quant);
      in = fake_quant->out;
    }
    ops.emplace_back(
        projection.linear(group.slot, in, group_rows(to, matrix.rows), moe_.quantize_activations));
  }

  void launch(const std::vector<Op>& ops, const Group& group) const {
    const Launch sizes{.tokens = group.rows.size()};
    Launcher{launcher_.gpu, launcher_.stream, launcher_.blas, linear_regions_, sizes}.launch_all(
        fuse(ops));
  }

  const Launcher& launcher_;
  const op::MoeFfn& moe_;
  MoeShape shape_;
  int64_t capacity_ = 0;  // Rows in each buffer.
  Region indices_;
  Region hidden_;
  Region gates_;  // Also holds the up outputs, interleaved, if one weight gives both.
  Region ups_;
  Region intermediate_;
  Region quantized_;
  CallRegions linear_regions_;
};

}  // namespace

bool can_route_on_gpu(const op::MoeFfn& moe, const Region& workspace) {
  return gpu::RoutedMoeBuffers(moe.shape()).bytes() <= aligned(workspace).bytes;
}

void launch_moe(const Launcher& launcher, const op::MoeFfn& moe) {
  const int64_t tokens = launcher.rows(moe.out);
  if (tokens == 0) return;
  // With no more (token, expert) pairs than experts, sorting would save few weight reads.
  const bool few = tokens <= gpu::kMaxGemvRows || tokens * moe.top_k() <= moe.num_experts;
  if (few && can_route_on_gpu(moe, launcher.regions.workspace)) {
    return GpuRoutedMoe(launcher, moe).launch();
  }
  HostSortedMoe(launcher, moe).launch();
}

}  // namespace shardfit::cuda
