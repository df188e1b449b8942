#include "device/cpu/schedule.h"

#include <algorithm>
#include <tuple>

#include "base/overloaded.h"
#include "device/cpu/moe.h"
#include "quant/cpu_workspace.h"

namespace shardfit::cpu {
namespace {

// With this many rows or fewer, handing a row to another core costs more than computing it.
constexpr int64_t kFewRows = 2;

struct Access {
  std::vector<Region> reads;
  std::vector<Region> writes;
  bool is_unknown = false;
};

// A placeholder for the part of the workspace that holds staged inputs or the MoE scratch. The real
// size varies with the call.
constexpr Region kStaged{Buffer{}, 0, 1};

// Returns whether matmul `b` can reuse the input that was staged for `a`.
bool shares_staged_input(const op::Linear& a, const op::Linear& b) {
  const auto form = [](const op::Linear& linear) {
    return std::tuple(linear.in.region.buffer, linear.in.region.offset, linear.out.rows,
                      linear.weight.matrix.columns, linear.quantize_activations);
  };
  return form(a) == form(b) && cpu::can_share_staged_input(a.weight.matrix, b.weight.matrix);
}

// Returns the regions that a task reads and writes. Three kinds of op are two tasks, of which the
// first is a row pass. Attention first stores keys and values, a MoE FFN first groups its tokens,
// and some matmuls first stage their input.
Access access_of(const Op& operation, bool is_row_pass, const Region& workspace,
                 Extension extension) {
  return std::visit(
      Overloaded{[](const op::Embedding& embed) {
                   return Access{{}, {embed.out.region}};
                 },
                 [&](const op::Linear& linear) {
                   if (is_row_pass) return Access{{linear.in.region}, {kStaged}};
                   // Each worker has its own panel, so in the workspace matmuls conflict only with
                   // attention.
                   const Region staged = stages_input(linear, extension) ? kStaged : Region();
                   return Access{{linear.in.region, staged, linear.other.region, workspace},
                                 {linear.out.region}};
                 },
                 [&](const op::Attention& a) {
                   if (is_row_pass) return Access{{a.keys.region, a.values.region}, {a.cache}};
                   // With a ring buffer, this task also stores every slice after the first.
                   if (a.ring_pages > 0) {
                     return Access{{a.queries.region, a.keys.region, a.values.region},
                                   {a.out.region, a.cache, workspace}};
                   }
                   return Access{{a.queries.region, a.cache}, {a.out.region, workspace}};
                 },
                 [&](const op::MoeFfn& e) {
                   if (is_row_pass) return Access{{e.in.region, e.routed.region}, {kStaged}};
                   return Access{{e.in.region, workspace}, {e.out.region, kStaged}};
                 },
                 [](const op::CausalConv1d& c) {
                   return Access{{c.in.region}, {c.out.region, c.conv_state}};
                 },
                 [](const op::GatedDeltaNet& d) {
                   return Access{{d.queries.region, d.keys.region, d.values.region, d.dt.region,
                                  d.beta.region},
                                 {d.out.region, d.states}};
                 },
                 [](const op::Rowwise& each) {
                   return Access{{each.in.region, each.other.region}, {each.out.region}};
                 },
                 [](const op::MoeCombine& sum) {
                   return Access{{sum.in.region, sum.routed.region}, {sum.out.region}};
                 },
                 [](const op::Binary& c) {
                   return Access{{c.other.region, c.in.region}, {c.out.region}};
                 },
                 [](const op::Gemm& /*gemm*/) { return Access{.is_unknown = true}; },
                 [](const rowwise::Any& /*any*/) { return Access{.is_unknown = true}; },
                 [](const op::Discard& /*discard*/) { return Access{}; },
                 [](const auto& simple_op) {
                   return Access{{simple_op.in.region}, {simple_op.out.region}};
                 }},
      operation);
}

// Returns whether even a single row is worth splitting among all workers. That includes unary ops,
// because a row of logits is long.
bool splits_within_rows(const Op& operation) {
  return has_own_sizes(operation) ||
         holds_any<op::Linear, op::Unary, op::PerHeadMatmul, op::CausalConv1d, op::GatedDeltaNet>(
             operation);
}

bool conflict(const Access& a, const Access& b) {
  const auto overlap = [](const std::vector<Region>& some, const std::vector<Region>& others) {
    return std::ranges::find_first_of(some, others, &Region::overlaps) != some.end();
  };
  return a.is_unknown || b.is_unknown || overlap(a.writes, b.reads) || overlap(a.reads, b.writes) ||
         overlap(a.writes, b.writes);
}

void store_rows(const op::Attention& attention, const HostCall& call, Range rows) {
  const KvLayout& layout = attention.layout;
  for (int64_t row = rows.begin; row < rows.end; ++row) {
    const TokenRecord& token = call.token(row);
    for (int64_t head = 0; head < layout.heads; ++head) {
      store_kv(layout, call.cached_head(attention, token, token.position, head),
               token.position % kPageTokens, host_row(attention.keys, row) + head * layout.head_dim,
               host_row(attention.values, row) + head * layout.head_dim);
    }
  }
}

// A ring buffer has limited room beside the sliding window, so a long call is processed in slices.
void attend_in_slices(const Kernels& kernels, const op::Attention& attention,
                      const WorkerContext& ctx) {
  const int64_t tokens = ctx.call.launch.tokens;
  for (int64_t first = 0; first < tokens; first += attention.max_slice_tokens()) {
    const Range slice{first, std::min(first + attention.max_slice_tokens(), tokens)};
    if (first > 0) {
      ctx.worker.barrier();
      const Range mine = ctx.worker.share(slice.size());
      store_rows(attention, ctx.call, {first + mine.begin, first + mine.end});
      if (ctx.worker.index() == 0) ctx.claimed.store(0, std::memory_order_relaxed);
      ctx.worker.barrier();
    }
    kernels.attend(attention, ctx, slice);
  }
}

void gather_rows(const op::GatherRows& gather, const HostCall& call, Range rows) {
  for (int64_t row = rows.begin; row < rows.end; ++row) {
    std::copy_n(host_row(gather.in, call.output_token(row)), gather.out.width,
                host_row(gather.out, row));
  }
}

void copy_rows(const op::CopyColumns& copy, Range rows) {
  for (int64_t row = rows.begin; row < rows.end; ++row) {
    float* out = host_row(copy.out, row);
    float* filled = out;
    if (!copy.columns.empty()) {
      filled = std::copy_n(host_row(copy.in, row) + copy.columns.begin, copy.columns.size(),
                           std::fill_n(out, copy.first_column, 0.0F));
    }
    std::fill(filled, out + copy.out.width, 0.0F);
  }
}

void perform(const Kernels& kernels, const Op& operation, bool is_row_pass,
             const WorkerContext& ctx) {
  const HostCall& call = ctx.call;
  const auto share = [&](int64_t rows) {
    if (call.launch.tokens > kFewRows) return ctx.worker.share(rows);
    return Range{0, ctx.worker.index() == 0 ? rows : 0};
  };
  const auto mine = [&](const Operand& out) { return share(call.rows(out)); };
  std::visit(
      Overloaded{[&](const op::Embedding& embed) { kernels.embed(embed, call, mine(embed.out)); },
                 [&](const op::Norm& norm) { kernels.norm(norm, call, mine(norm.out)); },
                 [&](const op::FakeQuant& fake_quant) {
                   kernels.fake_quant(fake_quant, call, mine(fake_quant.out));
                 },
                 [&](const op::Rope& rope) { kernels.rope(rope, call, mine(rope.out)); },
                 [&](const op::Binary& binary) { kernels.binary(binary, call, mine(binary.out)); },
                 [&](const op::GatherRows& gather) { gather_rows(gather, call, mine(gather.out)); },
                 [&](const op::CopyColumns& copy) { copy_rows(copy, mine(copy.out)); },
                 [&](const op::Linear& linear) {
                   if (call.rows(linear.out) == 0) return;
                   is_row_pass ? kernels.stage(linear, ctx, mine(linear.out))
                               : kernels.linear(linear, ctx);
                 },
                 [&](const op::Attention& attention) {
                   if (!is_row_pass) return attend_in_slices(kernels, attention, ctx);
                   store_rows(attention, call,
                              share(std::min(call.launch.tokens, attention.max_slice_tokens())));
                 },
                 [&](const op::Unary& unary_op) {
                   kernels.unary(unary_op, ctx.worker.share(
                                               call.rows(unary_op.out) * unary_op.out.width, 16));
                 },
                 [&](const op::Route& route) { route_rows(kernels, route, mine(route.out)); },
                 [&](const op::MoeFfn& moe) {
                   if (call.rows(moe.out) == 0) return;
                   if (!is_row_pass) return run_moe_ffn(kernels, moe, ctx);
                   if (ctx.worker.index() == 0) group_by_expert(kernels, moe, ctx);
                 },
                 [&](const op::MoeCombine& sum) { kernels.moe_combine(sum, call, mine(sum.out)); },
                 [&](const op::Gemm& matmul) { kernels.gemm(matmul, ctx); },
                 [&](const op::PerHeadMatmul& matmul) { kernels.per_head_matmul(matmul, ctx); },
                 [&](const op::CausalConv1d& conv) { kernels.causal_conv1d(conv, ctx); },
                 [&](const op::GatedDeltaNet& delta) { kernels.gated_delta_net(delta, ctx); },
                 [&](const op::Rowwise& each) {
                   kernels.run_rowwise(each.per_row,
                                       mine(each.out).scaled(rowwise::rows_of(each.per_row)));
                 },
                 [&](const rowwise::Any& any) {
                   kernels.run_rowwise(any, ctx.worker.share(rowwise::rows_of(any)));
                 },
                 [](const op::Discard& /*discard*/) {}},
      operation);
}

}  // namespace

Schedule::Schedule(const Kernels& kernels, const std::vector<Op>& ops, const CallRegions& regions)
    : kernels_(kernels), regions_(regions) {
  const op::Linear* staged = nullptr;  // The matmul whose staged input is still valid.
  for (const Op& operation : ops) {
    if (std::holds_alternative<op::Discard>(operation)) continue;
    const auto* linear = std::get_if<op::Linear>(&operation);
    if (linear != nullptr && stages_input(*linear, kernels.extension) &&
        (staged == nullptr || !shares_staged_input(*staged, *linear))) {
      tasks_.push_back({operation, true});
      staged_row_bytes_ = std::max(
          staged_row_bytes_, staged_row_bytes(linear->weight.matrix, linear->quantize_activations));
      staged = linear;
    }
    const auto* moe = std::get_if<op::MoeFfn>(&operation);
    tasks_.push_back({operation, !splits_within_rows(operation)});
    if (moe != nullptr || std::holds_alternative<op::Attention>(operation)) {
      tasks_.push_back({operation, false});
    }
    if (moe != nullptr) moe_shapes_.emplace_back(moe->shape(), moe->out.rows);
    const Access access = access_of(operation, false, regions_.workspace, kernels_.extension);
    if (staged != nullptr &&
        conflict({{}, access.writes, access.is_unknown}, {{staged->in.region, kStaged}})) {
      staged = nullptr;
    }
  }
  counters_ = std::vector<Counter>(tasks_.size());
  place_barriers(false);
  place_barriers(true);
}

void Schedule::place_barriers(bool few_rows) {
  // The bool says that only worker 0 runs the task.
  std::vector<std::pair<Access, bool>> unfinished;
  for (Task& task : tasks_) {
    const Access access =
        access_of(task.operation, task.is_row_pass, regions_.workspace, kernels_.extension);
    const bool alone = few_rows && task.is_row_pass;
    const bool needed = std::ranges::any_of(unfinished, [&](const auto& earlier) {
      return !(alone && earlier.second) && conflict(access, earlier.first);
    });
    (few_rows ? task.barrier_before_few_rows : task.barrier_before) = needed;
    if (needed) unfinished.clear();
    unfinished.emplace_back(access, alone);
  }
}

void Schedule::run(ThreadPool& pool, const Launch& launch) {
  for (Counter& counter : counters_) counter.claimed.store(0, std::memory_order_relaxed);
  HostCall call{regions_, launch};
  const Region& all = regions_.workspace;
  uint64_t staged = staged_row_bytes_ * std::max(launch.tokens, launch.logits.size());
  for (const auto& [shape, rows] : moe_shapes_) {
    staged = std::max(staged, moe_workspace_bytes(shape, launch.count(rows)));
  }
  call.regions.workspace = all.part(staged, all.bytes - staged);
  pool.run([&](const ThreadPool::Worker& worker) {
    for (size_t i = 0; i < tasks_.size(); ++i) {
      const Task& task = tasks_[i];
      if (launch.tokens <= kFewRows ? task.barrier_before_few_rows : task.barrier_before) {
        worker.barrier();
      }
      perform(kernels_, task.operation, task.is_row_pass,
              {kernels_.extension, call, worker, counters_[i].claimed, host_address(all)});
    }
  });
}

}  // namespace shardfit::cpu
