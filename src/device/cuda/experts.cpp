#include "device/cuda/experts.h"

#include <algorithm>
#include <map>
#include <utility>

#include "base/error.h"
#include "quant/gpu_workspace.h"

namespace shardfit::cuda {
namespace {

using Projection = op::Experts::Projection;

PackedWeight packed(const Stack& stack) {
  return {address(stack.region), stack.matrix, stack.stride};
}

PackedWeight packed(const std::optional<Stack>& stack) {
  return stack ? packed(*stack) : PackedWeight();
}

Region cut(Region& rest, uint64_t bytes) {
  const Region first = rest.part(0, bytes);
  rest = rest.part(bytes, rest.bytes - bytes);
  return first;
}

/// The kernels read the routed experts and their slots on the GPU. Each (token, expert) pair reads
/// its expert's weights separately.
class RoutedExperts {
 public:
  RoutedExperts(const Launcher& launcher, const op::Experts& experts)
      : launcher_(launcher), experts_(experts), arrays_(experts.shape()) {
    Region rest = aligned(launcher.regions.workspace);
    capacity_ = static_cast<int64_t>(rest.bytes / arrays_.bytes());
    inner_ = address<float>(cut(rest, capacity_ * arrays_.intermediate));
    ups_ = address<float>(cut(rest, capacity_ * arrays_.ups));
    rounded_ = address<float>(cut(rest, capacity_ * arrays_.quantized));
    reordered_ = address<float>(rest);
  }

  void launch() const {
    const int64_t tokens = launcher_.rows(experts_.out);
    const int chosen = as_int(experts_.chosen());
    for (int64_t first = 0; first < tokens; first += capacity_) {
      Routes routes{address<RoutedExpert>(experts_.choices.region) + first * chosen,
                    experts_.slots.bytes == 0 ? nullptr : address<int32_t>(experts_.slots),
                    as_int(std::min(capacity_, tokens - first) * chosen), chosen};
      fill_inner(floats(experts_.in) + first * experts_.in.width, routes);
      routes.repeats = 1;
      float* out = floats(experts_.out) + first * experts_.out.width;
      launcher_.launch(prepare(experts_.down, inner_, routes, out, experts_.in.width));
    }
  }

 private:
  static call::Product::Part part_of(const Projection& projection, float* out, int64_t width) {
    return {packed(projection.weight),
            {.bias = packed(projection.bias), .out = out, .stride = width}};
  }

  void fill_inner(const float* in, const Routes& routes) const {
    const int64_t width = experts_.down.weight.matrix.columns;
    call::Product gate = prepare(experts_.gate, in, routes, inner_, width);
    if (experts_.up && arrays_.ups > 0) {
      launcher_.launch(gate);
      launcher_.launch(prepare(*experts_.up, in, routes, ups_, width));
      launcher_.launch(call::Gate{inner_, ups_, 1, routes.count * width, experts_.gating, inner_});
      return;
    }
    gate.gate = Epilogue::silu_gate;
    gate.gating = experts_.gating;
    if (experts_.up) gate.parts[gate.part_count++] = part_of(*experts_.up, inner_, width);
    launcher_.launch(gate);
  }

  /// Queues any fake quantization and permutation of the input, and returns the GEMV to launch
  /// next.
  call::Product prepare(const Projection& projection, const float* in, Routes routes, float* out,
                        int64_t width) const {
    const Matrix& matrix = projection.weight.matrix;
    if (projection.rounding) {
      launcher_.launch(call::Round{.in = in,
                                   .rows = routes.count,
                                   .width = as_int(matrix.columns),
                                   .rounding = *projection.rounding,
                                   .scale = packed(projection.scale),
                                   .zero_point = packed(projection.zero_point),
                                   .out = rounded_,
                                   .routes = routes});
      in = rounded_;
      routes.repeats = 1;
    }
    if (matrix.scaling.act_order) {
      launcher_.launch(
          call::Reorder{in, packed(projection.weight), routes.count, reordered_, routes});
      in = reordered_;
      routes.repeats = 1;
    }
    return {.in = in,
            .rows = 1,
            .routes = routes,
            .part_count = 1,
            .parts = {part_of(projection, out, width)}};
  }

  const Launcher& launcher_;
  const op::Experts& experts_;
  gpu::RoutedMoeBuffers arrays_;
  int64_t capacity_ = 0;  // In tokens.
  float* inner_ = nullptr;
  float* ups_ = nullptr;
  float* rounded_ = nullptr;
  float* reordered_ = nullptr;
};

/// Sorts the (token, expert) pairs by expert on the host, and runs each expert's rows as ordinary
/// linear layers.
class SortedExperts {
 public:
  SortedExperts(const Launcher& launcher, const op::Experts& experts)
      : launcher_(launcher), experts_(experts), shape_(experts.shape()) {
    Region rest = aligned(launcher.regions.workspace);
    capacity_ = rows_that_fit(rest.bytes);
    const gpu::SortedMoeBuffers arrays(shape_, capacity_);
    indices_ = cut(rest, arrays.indices);
    outer_ = cut(rest, arrays.hidden);
    gates_ = cut(rest, experts.up ? arrays.intermediate : 2 * arrays.intermediate);
    ups_ = cut(rest, experts.up ? arrays.intermediate : 0);
    inner_ = cut(rest, arrays.intermediate);
    rounded_ = cut(rest, arrays.quantized);
    for_products_.workspace = rest;
  }

  // Experts with few rows share a batch, so the kernels around their matmuls launch only once.
  void launch() const {
    Batch batch;
    for (const auto& [slot, choices] : choices_by_slot()) {
      for (std::span rest(choices); !rest.empty();) {
        const int64_t count = std::min(std::ssize(rest), capacity_);
        if (batch.rows() + count > capacity_) launch(std::exchange(batch, {}));
        batch.groups.push_back({slot, {batch.rows(), batch.rows() + count}});
        batch.choices.insert(batch.choices.end(), rest.begin(), rest.begin() + count);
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
    int64_t rows() const { return std::ssize(choices); }

    std::vector<int32_t> choices;  ///< For each row, the index of its (token, expert) pair.
    std::vector<Group> groups;
  };

  int64_t rows_that_fit(uint64_t bytes) const {
    const int64_t tokens = launcher_.rows(experts_.out);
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

  std::map<int32_t, std::vector<int32_t>> choices_by_slot() const {
    const auto choices =
        fetch<RoutedExpert>(experts_.choices.region, launcher_.rows(experts_.out) * shape_.top_k);
    const auto slots = fetch<int32_t>(experts_.slots, experts_.slots.bytes / sizeof(int32_t));
    const Routes routes{choices.data(), slots.empty() ? nullptr : slots.data()};
    std::map<int32_t, std::vector<int32_t>> sorted;
    for (int32_t i = 0; i < std::ssize(choices); ++i) {
      if (const int slot = routes.slot(i); slot >= 0) sorted[slot].push_back(i);
    }
    return sorted;
  }

  void launch(const Batch& batch) const {
    launcher_.stream.send(std::as_bytes(std::span(batch.choices)), address(indices_));
    const auto* indices = address<int32_t>(indices_);
    const int rows = as_int(batch.rows());
    const int width = as_int(experts_.in.width);
    launcher_.launch(call::SortRows{floats(experts_.in), indices, as_int(shape_.top_k), false, rows,
                                    width, address<float>(outer_)});
    for (const Group& group : batch.groups) {
      std::vector<Op> ops;
      add_product(experts_.gate, group, outer_, gates_, ops);
      if (experts_.up) add_product(*experts_.up, group, outer_, ups_, ops);
      launch(ops, group);
    }
    const auto* gates = address<float>(gates_);
    launcher_.launch(call::Gate{gates, experts_.up ? address<float>(ups_) : gates + 1,
                                experts_.up ? 1 : 2, rows * shape_.down.columns, experts_.gating,
                                address<float>(inner_)});
    for (const Group& group : batch.groups) {
      std::vector<Op> ops;
      add_product(experts_.down, group, inner_, outer_, ops);
      launch(ops, group);
    }
    launcher_.launch(call::SortRows{address<float>(outer_), indices, 1, true, rows, width,
                                    floats(experts_.out)});
  }

  void add_product(const Projection& projection, const Group& group, const Region& from,
                   const Region& to, std::vector<Op>& ops) const {
    const auto its_rows = [&](const Region& array, int64_t width) {
      const uint64_t row_bytes = width * sizeof(float);
      return Operand{array.part(group.rows.begin * row_bytes, group.rows.size() * row_bytes),
                     RowKind::tokens, width};
    };
    const auto its_weight = [&](const std::optional<Stack>& stack) {
      return stack ? std::optional(stack->at(group.slot)) : std::nullopt;
    };
    const Matrix& matrix = projection.weight.matrix;
    Operand in = its_rows(from, matrix.columns);
    if (projection.rounding) {
      const op::Round round{in, *projection.rounding, its_weight(projection.scale),
                            its_weight(projection.zero_point), its_rows(rounded_, matrix.columns)};
      ops.emplace_back(round);
      in = round.out;
    }
    ops.emplace_back(op::Linear{.in = in,
                                .weight = projection.weight.at(group.slot),
                                .bias = its_weight(projection.bias),
                                .out = its_rows(to, matrix.rows),
                                .may_round = experts_.may_round});
  }

  void launch(const std::vector<Op>& ops, const Group& group) const {
    const Launch sizes{.tokens = group.rows.size()};
    const Launcher products{launcher_.gpu, launcher_.stream, launcher_.blas, for_products_, sizes};
    for (const Task& task : fuse(ops)) std::visit(products, task);
  }

  const Launcher& launcher_;
  const op::Experts& experts_;
  MoeShape shape_;
  int64_t capacity_ = 0;  // Rows in each buffer.
  Region indices_;
  Region outer_;
  Region gates_;  // Also holds the up outputs, interleaved, if one weight gives both.
  Region ups_;
  Region inner_;
  Region rounded_;
  CallRegions for_products_;
};

}  // namespace

bool can_route_on_gpu(const op::Experts& experts, const Region& workspace) {
  return gpu::RoutedMoeBuffers(experts.shape()).bytes() <= aligned(workspace).bytes;
}

void launch_experts(const Launcher& launcher, const op::Experts& experts) {
  const int64_t tokens = launcher.rows(experts.out);
  if (tokens == 0) return;
  // With no more (token, expert) pairs than experts, sorting would save few weight reads.
  const bool few = tokens <= gpu::kMaxGemvRows || tokens * experts.chosen() <= experts.experts;
  if (few && can_route_on_gpu(experts, launcher.regions.workspace)) {
    return RoutedExperts(launcher, experts).launch();
  }
  SortedExperts(launcher, experts).launch();
}

}  // namespace shardfit::cuda
