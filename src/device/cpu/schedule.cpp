#include "device/cpu/schedule.h"

#include <algorithm>
#include <tuple>

#include "base/overloaded.h"
#include "encoding/cpu_workspace.h"

namespace shardfit::cpu {
namespace {

// Up to here, handing a row to another core costs more than computing it.
constexpr int64_t kFewRows = 2;

struct Access {
  std::vector<Region> reads;
  std::vector<Region> writes;
};

// Stands for the part of the workspace that holds staged inputs, whose size varies with the call.
constexpr Region kStaged{Buffer{}, 0, 1};

uint64_t staged_bytes(const op::Linear& linear) {
  return staged_row_bytes(linear.weight.matrix, linear.may_round);
}

// Whether the input that was staged for one product serves the next as well.
bool stages_alike(const op::Linear& a, const op::Linear& b) {
  const auto form = [](const op::Linear& linear) {
    const Matrix& matrix = linear.weight.matrix;
    return std::tuple(linear.in.region.buffer, linear.in.region.offset, linear.out.rows,
                      matrix.columns, bits_of(matrix.encoding), matrix.scaling.group);
  };
  return form(a) == form(b) && !a.weight.matrix.scaling.reordered &&
         !b.weight.matrix.scaling.reordered;
}

// Attention is two tasks: the row-wise one stores keys and values, the other attends. So is a
// product whose input must be staged.
Access access_of(const Op& operation, bool rowwise, const Region& workspace) {
  return std::visit(
      Overloaded{[](const op::Embed& embed) {
                   return Access{{}, {embed.out.region}};
                 },
                 [&](const op::Linear& linear) {
                   if (rowwise) return Access{{linear.in.region}, {kStaged}};
                   // Each worker has a panel of its own, so products conflict only with attention
                   // there.
                   const Region in = staged_bytes(linear) > 0 ? kStaged : linear.in.region;
                   return Access{{in, linear.other.region, workspace}, {linear.out.region}};
                 },
                 [&](const op::Attention& a) {
                   return rowwise ? Access{{a.keys.region, a.values.region}, {a.cache}}
                                  : Access{{a.queries.region, a.cache}, {a.out.region, workspace}};
                 },
                 [](const op::Combine& c) {
                   return Access{{c.other.region, c.in.region}, {c.out.region}};
                 },
                 [](const op::Discard& /*discard*/) { return Access{}; },
                 [](const auto& unary) {
                   return Access{{unary.in.region}, {unary.out.region}};
                 }},
      operation);
}

bool overlap(const std::vector<Region>& some, const std::vector<Region>& others) {
  return std::ranges::any_of(some, [&](const Region& region) {
    return std::ranges::any_of(others, [&](const Region& other) { return region.overlaps(other); });
  });
}

bool conflict(const Access& a, const Access& b) {
  return overlap(a.writes, b.reads) || overlap(a.reads, b.writes) || overlap(a.writes, b.writes);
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

void select_rows(const op::Select& select, const HostCall& call, Range rows) {
  for (int64_t row = rows.begin; row < rows.end; ++row) {
    std::copy_n(host_row(select.in, call.output_token(row)), select.out.width,
                host_row(select.out, row));
  }
}

void perform(const Kernels& kernels, const Op& operation, bool rowwise, const Team& team) {
  const HostCall& call = team.call;
  const auto mine = [&](const Operand& out) {
    if (call.launch.tokens > kFewRows) return team.worker.share(call.rows(out));
    return Range{0, team.worker.index() == 0 ? call.rows(out) : 0};
  };
  std::visit(
      Overloaded{
          [&](const op::Embed& embed) { kernels.embed(embed, call, mine(embed.out)); },
          [&](const op::Norm& norm) { kernels.norm(norm, call, mine(norm.out)); },
          [&](const op::Round& round) { kernels.round(round, call, mine(round.out)); },
          [&](const op::Rope& rope) { kernels.rope(rope, call, mine(rope.out)); },
          [&](const op::Combine& combine) { kernels.combine(combine, call, mine(combine.out)); },
          [&](const op::Select& select) { select_rows(select, call, mine(select.out)); },
          [&](const op::Linear& linear) {
            if (call.rows(linear.out) == 0) return;
            rowwise ? kernels.stage(linear, team, mine(linear.out)) : kernels.linear(linear, team);
          },
          [&](const op::Attention& attention) {
            rowwise ? store_rows(attention, call, mine(attention.out))
                    : kernels.attend(attention, team);
          },
          [](const op::Discard& /*discard*/) {}},
      operation);
}

}  // namespace

Schedule::Schedule(const std::vector<Op>& ops, const CallRegions& regions) : regions_(regions) {
  const op::Linear* staged = nullptr;  // The product whose staged input is still good.
  for (const Op& operation : ops) {
    if (std::holds_alternative<op::Discard>(operation)) continue;
    const auto* linear = std::get_if<op::Linear>(&operation);
    if (linear != nullptr && staged_bytes(*linear) > 0 &&
        (staged == nullptr || !stages_alike(*staged, *linear))) {
      tasks_.push_back({operation, true});
      staged_row_bytes_ = std::max(staged_row_bytes_, staged_bytes(*linear));
      staged = linear;
    }
    tasks_.push_back({operation, linear == nullptr});
    if (std::holds_alternative<op::Attention>(operation)) tasks_.push_back({operation, false});
    const Access access = access_of(operation, false, regions_.workspace);
    if (staged != nullptr && overlap(access.writes, {staged->in.region})) staged = nullptr;
  }
  counters_ = std::vector<Counter>(tasks_.size());
  place_barriers(false);
  place_barriers(true);
}

void Schedule::place_barriers(bool few_rows) {
  std::vector<std::pair<Access, bool>> unfinished;  // With whether only worker 0 runs it.
  for (Task& task : tasks_) {
    const Access access = access_of(task.operation, task.rowwise, regions_.workspace);
    const bool alone = few_rows && task.rowwise;
    const bool needed = std::ranges::any_of(unfinished, [&](const auto& earlier) {
      return !(alone && earlier.second) && conflict(access, earlier.first);
    });
    (few_rows ? task.barrier_before_few_rows : task.barrier_before) = needed;
    if (needed) unfinished.clear();
    unfinished.emplace_back(access, alone);
  }
}

void Schedule::run(const Kernels& kernels, ThreadPool& pool, const Launch& launch) {
  for (Counter& counter : counters_) counter.claimed.store(0, std::memory_order_relaxed);
  HostCall call{regions_, launch};
  const Region& all = regions_.workspace;
  const uint64_t staged = staged_row_bytes_ * std::max(launch.tokens, launch.logits.size());
  call.regions.workspace = all.part(staged, all.bytes - staged);
  pool.run([&](const ThreadPool::Worker& worker) {
    for (size_t i = 0; i < tasks_.size(); ++i) {
      const Task& task = tasks_[i];
      if (launch.tokens <= kFewRows ? task.barrier_before_few_rows : task.barrier_before) {
        worker.barrier();
      }
      perform(kernels, task.operation, task.rowwise,
              {call, worker, counters_[i].claimed, host_address(all)});
    }
  });
}

}  // namespace shardfit::cpu
