#include "cli/plan_view.h"

#include <fmt/core.h>

#include <algorithm>
#include <cmath>
#include <set>

#include "base/strings.h"
#include "shardfit/size.h"

namespace shardfit::cli {
namespace {

constexpr int kBarCells = 20;

std::string memory_bar(const DevicePlan& device) {
  const auto full =
      static_cast<double>(std::max({device.budget_bytes, device.total_bytes(), uint64_t{1}}));
  std::string bar;
  uint64_t bytes = 0;
  int cells = 0;
  const auto extend = [&](uint64_t more, const char* cell) {
    bytes += more;
    for (; cells < std::lround(static_cast<double>(bytes) / full * kBarCells); ++cells) bar += cell;
  };
  extend(device.weights_bytes, "█");
  extend(device.kv_cache_bytes, "▓");
  extend(device.scratch_bytes, "▒");
  for (; cells < kBarCells; ++cells) bar += "·";
  if (device.total_bytes() > device.budget_bytes) {
    return fmt::format("{} {} over", bar, format_size(device.total_bytes() - device.budget_bytes));
  }
  return fmt::format("{} {:3.0f}%", bar, static_cast<double>(bytes) / full * 100);
}

std::string memory_table(const Plan& plan) {
  const auto line = [](const auto&... cells) {
    const std::string text = fmt::format("{:<11} {:>10} {:>10} {:>10} {:>10}  {}", cells...);
    return std::string(trim(text)) + "\n";
  };
  std::string table = line("device", "█ weights", "▓ KV cache", "▒ scratch", "budget", "");
  for (const DevicePlan& device : plan.devices) {
    table += line(printable(device.name), format_size(device.weights_bytes),
                  format_size(device.kv_cache_bytes), format_size(device.scratch_bytes),
                  format_size(device.budget_bytes), memory_bar(device));
  }
  if (plan.offloaded_bytes > 0)
    table += line("disk", format_size(plan.offloaded_bytes), "", "", "", "");
  return table;
}

/// Consecutively numbered modules with the same placement, such as "model.layers.0-14.mlp.experts".
struct ModuleRun {
  explicit ModuleRun(const ModulePlacement& entry) : placement(placement_text(entry)) {
    for (const std::string_view segment : split(entry.module, '.')) {
      if (!first && (first = last = parse_integer(segment))) continue;
      (first ? ending : stem).append(first || !stem.empty() ? "." : "").append(segment);
    }
    // Other submodules are listed as their block.
    if (!ending.ends_with(".experts")) ending.clear();
  }

  std::string modules() const {
    if (!first || !last) return stem;
    return fmt::format("{}{}{}{}{}", stem, stem.empty() ? "" : ".", *first,
                       last == first ? "" : fmt::format("-{}", *last), ending);
  }

  std::string stem;
  std::optional<int64_t> first;
  std::optional<int64_t> last;
  std::string ending;
  std::string placement;
};

std::string module_table(const Plan& plan) {
  std::vector<ModuleRun> lines;
  for (const ModulePlacement& entry : plan.placements) {
    ModuleRun next(entry);
    const auto continued = std::ranges::find_if(lines, [&](const ModuleRun& line) {
      return line.last && next.first && *next.first >= *line.last &&
             *next.first - 1 <= *line.last && line.stem == next.stem &&
             line.ending == next.ending && line.placement == next.placement;
    });
    if (continued == lines.end()) {
      lines.push_back(std::move(next));
    } else {
      continued->last = next.first;
    }
  }
  size_t width = 22;
  for (const ModuleRun& line : lines) width = std::max(width, line.modules().size());
  std::string table;
  for (const ModuleRun& line : lines) {
    table +=
        fmt::format("{:<{}} {}\n", printable(line.modules()), width, printable(line.placement));
  }
  return table;
}

std::string rank_table(const Plan& plan) {
  const auto line = [](const auto&... cells) {
    const std::string text =
        fmt::format("{:<5} {:<11} {:<8} {:<12} {:<9} {:<12} {:<8} {:<8} {}", cells...);
    return std::string(trim(text)) + "\n";
  };
  const RankPlan& first = plan.ranks.front();
  std::string table = line("rank", "device", "layers", "query heads", "KV heads", "MLP width",
                           "experts", "threads", first.host.empty() ? "" : "host");
  for (size_t index = 0; index < plan.ranks.size(); ++index) {
    const RankPlan& rank = plan.ranks[index];
    table += line(index, printable(plan.devices[index].name), range_text(rank.layers),
                  range_text(rank.query_heads), range_text(rank.kv_heads), range_text(rank.ffn),
                  range_text(rank.experts), rank.threads, printable(rank.host));
  }
  if (plan.tp == 1) return table;
  return table + fmt::format("The layers are sharded by the {} plan.\n", printable(plan.tp_source));
}

}  // namespace

std::string placement_text(const ModulePlacement& entry) {
  if (entry.prefill != entry.decode) {
    return fmt::format("{}, prefill on {}, decode on {}", entry.stored, entry.prefill,
                       entry.decode);
  }
  return entry.stored == entry.decode ? entry.stored : entry.stored + ", runs on " + entry.decode;
}

std::string range_text(const IndexRange& range) {
  if (range.to - range.from > 1) return fmt::format("{}-{}", range.from, range.to - 1);
  return range.to > range.from ? std::to_string(range.from) : "-";
}

std::string verdict_text(const Plan& plan) {
  if (plan.fits) {
    return fmt::format(
        "Peak host memory {}is at most {}, with {} for the program.{}\n",
        plan.ranks.empty() || plan.ranks.front().host.empty() ? "" : "of a process ",
        format_size(plan.predicted_peak_rss_bytes), format_size(plan.host_overhead_bytes),
        plan.placements.empty()
            ? ""
            : fmt::format(" Predicted {}: {:.3g} tokens/s.", plan.trains ? "training" : "decode",
                          plan.predicted_tokens_per_second));
  }
  std::string text = fmt::format("It does not fit: {} ({} bytes) short.{}\n",
                                 format_size(plan.shortfall_bytes), plan.shortfall_bytes,
                                 plan.suggestions.empty() ? "" : " Each of these would fit:");
  for (const Suggestion& suggestion : plan.suggestions) {
    text += fmt::format("  {:<28} {}\n", printable(join(suggestion.flags, " ")),
                        printable(suggestion.reason));
  }
  return text;
}

std::string settings_text(const Plan& plan) {
  const int cache_bits = plan.kv_cache == KvCache::f32      ? 32
                         : plan.kv_cache == KvCache::bits16 ? 16
                                                            : 8;
  std::string text =
      fmt::format("context {}, batch {}, {}-bit KV cache", plan.context, plan.batch, cache_bits);
  if (!plan.quantize.empty()) text += ", blocks as " + printable(plan.quantize);
  if (!plan.quantize_head.empty())
    text += ", embedding and LM head as " + printable(plan.quantize_head);
  if (plan.group_size) text += fmt::format(", group size {}", *plan.group_size);
  if (!plan.adapter.empty()) text += ", adapter " + printable(plan.adapter);
  return text;
}

std::string details_text(const Plan& plan) {
  std::string text = memory_table(plan) + "\n" +
                     (plan.ranks.empty() ? module_table(plan) : rank_table(plan)) + "\n";
  std::set<std::string> sources = {"--max-memory"};
  for (const DevicePlan& device : plan.devices) {
    if (!sources.insert(device.budget_source).second) continue;
    text += fmt::format("The budget comes from {}.\n", printable(device.budget_source));
  }
  for (const DevicePlan& device : plan.devices) {
    if (device.driver_reserve_bytes == 0) continue;
    text += fmt::format("Outside the budget of {}, the driver and other programs have {}.\n",
                        printable(device.name), format_size(device.driver_reserve_bytes));
  }
  for (const DevicePlan& device : plan.devices) {
    if (device.expert_cache_bytes == 0) continue;
    text += fmt::format("Of the scratch on {}, {} is the expert cache.\n", printable(device.name),
                        format_size(device.expert_cache_bytes));
  }
  for (const DevicePlan& device : plan.devices) {
    if (!plan.trains || device.total_bytes() == 0) continue;
    text += fmt::format(
        "Of the scratch on {}, {} is gradients and the optimizer's state, and {} is saved "
        "activations.\n",
        printable(device.name), format_size(device.optimizer_bytes),
        format_size(device.kept_activation_bytes));
  }
  if (plan.kv_tokens > 0 && plan.kv_tokens < plan.batch * plan.context)
    text += fmt::format("The sequences share a KV pool of {} tokens.\n", plan.kv_tokens);
  if (plan.substitutes != Substitutes::none) {
    text += fmt::format("The weights include 4-bit copies of {} modules, which draft tokens.\n",
                        plan.substitutes == Substitutes::all ? "all" : "the offloaded");
  }
  if (plan.speculation && plan.speculation->draft_plan) {
    for (const DevicePlan& device : plan.speculation->draft_plan->devices) {
      if (device.total_bytes() == 0) continue;
      text += fmt::format(
          "The {} also takes {} on {}.\n",
          plan.draft_model.empty() ? "MTP head" : "draft model " + printable(plan.draft_model),
          format_size(device.total_bytes()), printable(device.name));
    }
  }
  if (plan.recomputes) text += "Each block is computed again in the backward pass.\n";
  if (plan.runnable) return text;
  text += "shardfit cannot run this family, so the plan comes from its tensors' headers.\n";
  for (const std::string& entry : plan.estimated) text += "Estimated: " + printable(entry) + "\n";
  for (const std::string& entry : plan.unknown) text += "Unknown: " + printable(entry) + "\n";
  return text;
}

std::string render_plan(const Plan& plan) {
  return fmt::format("{}{}: {}\n\n{}{}", printable(plan.model),
                     plan.commit ? " at " + printable(plan.commit->substr(0, 7)) : "",
                     settings_text(plan), details_text(plan), verdict_text(plan));
}

}  // namespace shardfit::cli
