#include "cli/plan_page.h"

#include <fmt/core.h>

#include <algorithm>

#include "base/strings.h"
#include "cli/plan_view.h"
#include "shardfit/size.h"

namespace shardfit::cli {
namespace {

constexpr std::string_view kHead = R"(<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<style>
:root { color-scheme: light dark; }
body { font: 15px/1.5 system-ui, sans-serif; max-width: 62rem; margin: 2rem auto; padding: 0 1rem; overflow-wrap: anywhere; }
h1 { font-size: 1.4rem; margin-bottom: 0; }
h2 { font-size: 1.1rem; margin-top: 2rem; }
h3 { font-size: 1rem; margin: 1rem 0 .25rem; }
pre { overflow-x: auto; font-size: .85rem; }
.verdict { border-left: 4px solid #2e8b57; padding: .25rem .75rem; white-space: pre-wrap; }
.short { border-color: #d33; }
.rows { display: grid; grid-template-columns: minmax(4.5rem, max-content) minmax(6rem, 1fr) minmax(5rem, 13rem); gap: .3rem .75rem; align-items: center; }
.track { position: relative; height: 1.3rem; background: #8883; }
.track i { position: absolute; height: 100%; }
.weights { background: #2f6fb7; }
.cache { background: #e69f00; }
.scratch { background: #8fc1e3; }
.over { background: repeating-linear-gradient(45deg, #d33 0 3px, #0000 3px 8px); }
.key { display: inline-block; margin-right: 1rem; }
.key i { display: inline-block; width: .8rem; height: .8rem; margin-right: .35rem; }
.blocks { display: flex; flex-wrap: wrap; gap: 3px; }
.blocks span { min-width: 1.5rem; padding: .15rem .4rem; text-align: center; color: #111; border-bottom: 5px solid; }
</style>
)";

std::string escaped(std::string_view text) {
  std::string html;
  for (const char byte : printable(text)) {
    html += std::string_view("&<>\"'").find(byte) == std::string_view::npos
                ? std::string(1, byte)
                : fmt::format("&#{};", int{byte});
  }
  return html;
}

std::string escaped_lines(std::string_view text) {
  std::vector<std::string> lines;
  for (const std::string_view line : split(trim(text), '\n')) lines.push_back(escaped(line));
  return join(lines, "\n");
}

// Hues advance by the golden angle, so adjacent devices look different for any number of devices.
std::string colour_of(const Plan& plan, std::string_view device) {
  const auto found = std::ranges::find(plan.devices, device, &DevicePlan::name);
  if (found == plan.devices.end()) return "#bbb";
  return fmt::format("hsl({} 60% 68%)", (150 + 137 * (found - plan.devices.begin())) % 360);
}

std::string bar_segment(uint64_t from, uint64_t to, uint64_t whole, std::string_view kind,
                        std::string_view colour = "") {
  const double unit = 100 / static_cast<double>(std::max<uint64_t>(whole, 1));
  return fmt::format(R"(<i class="{}" style="left:{:.2f}%;width:{:.2f}%{}{}"></i>)", kind,
                     static_cast<double>(from) * unit, static_cast<double>(to - from) * unit,
                     colour.empty() ? "" : ";background:", colour);
}

std::string track_row(std::string_view label, std::string_view segments, std::string_view figures) {
  return fmt::format("<span>{}</span><div class=\"track\">{}</div><span>{}</span>\n",
                     escaped(label), segments, escaped(figures));
}

std::string memory_section(const Plan& plan) {
  std::string rows;
  for (const DevicePlan& device : plan.devices) {
    const uint64_t total = device.total_bytes();
    const uint64_t whole = std::max(device.budget_bytes, total);
    const uint64_t cached = device.weights_bytes + device.kv_cache_bytes;
    std::string bar = bar_segment(0, device.weights_bytes, whole, "weights") +
                      bar_segment(device.weights_bytes, cached, whole, "cache") +
                      bar_segment(cached, total, whole, "scratch");
    if (total > device.budget_bytes) bar += bar_segment(device.budget_bytes, total, whole, "over");
    rows +=
        track_row(device.name, bar,
                  fmt::format("{} of {}", format_size(total), format_size(device.budget_bytes)));
  }
  if (plan.offloaded_bytes > 0)
    rows += track_row("disk", bar_segment(0, 1, 1, "weights"), format_size(plan.offloaded_bytes));
  return fmt::format(
      R"(<h2>Memory</h2>
<p><span class="key"><i class="weights"></i>weights</span><span class="key"><i class="cache"></i>KV cache</span><span class="key"><i class="scratch"></i>scratch</span>{}</p>
<div class="rows" id="memory">
{}</div>
)",
      plan.fits ? "" : R"(<span class="key"><i class="over"></i>over the budget</span>)", rows);
}

/// Labels a block by its number. A separately placed submodule gets the number and its own name.
std::string short_name(std::string_view module) {
  const std::vector<std::string_view> segments = split(module, '.');
  const auto number = std::ranges::find_if(
      segments, [](std::string_view segment) { return parse_integer(segment).has_value(); });
  if (number == segments.end() || number + 1 == segments.end())
    return std::string(segments.empty() ? module : segments.back());
  return fmt::format("{} {}", *number, segments.back());
}

std::string blocks_section(const Plan& plan) {
  std::string keys;
  const auto add_key = [&](std::string_view device) {
    keys += fmt::format(R"(<span class="key"><i style="background:{}"></i>{}</span>)",
                        colour_of(plan, device), escaped(device));
  };
  for (const DevicePlan& device : plan.devices) add_key(device.name);
  if (plan.offloaded_bytes > 0) add_key("disk");
  std::string blocks;
  for (const ModulePlacement& entry : plan.placements) {
    blocks += fmt::format(
        "<span title=\"{}: {}\" style=\"background:{};border-color:{}\">{}</span>\n",
        escaped(entry.module), escaped(placement_text(entry)), colour_of(plan, entry.stored),
        colour_of(plan, entry.decode), escaped(short_name(entry.module)));
  }
  return fmt::format(
      "<h2>Blocks</h2>\n<p>A block's colour shows where it is stored. Its lower edge shows "
      "where it decodes.</p>\n"
      "<p>{}</p>\n<div class=\"blocks\" id=\"blocks\">\n{}</div>\n",
      keys, blocks);
}

// Draws each rank's range along one axis. Each rank has its own row, because adjacent ranks may
// share an attention head.
std::string shard_ranges(const Plan& plan, std::string_view title, IndexRange RankPlan::*axis) {
  int64_t whole = 0;
  for (const RankPlan& rank : plan.ranks) whole = std::max(whole, (rank.*axis).to);
  if (whole == 0) return "";
  std::string rows;
  for (size_t index = 0; index < plan.ranks.size(); ++index) {
    const IndexRange range = plan.ranks[index].*axis;
    const std::string& device = plan.devices[index].name;
    rows += track_row(fmt::format("rank {}, {}", index, device),
                      bar_segment(range.from, range.to, whole, "cut", colour_of(plan, device)),
                      range_text(range));
  }
  return fmt::format("<h3>{}</h3>\n<div class=\"rows\">\n{}</div>\n", title, rows);
}

std::string ranks_section(const Plan& plan) {
  std::string html = "<h2>Ranks</h2>\n" + shard_ranges(plan, "Blocks", &RankPlan::layers);
  if (plan.tp == 1) return html;
  return html + shard_ranges(plan, "Query heads", &RankPlan::query_heads) +
         shard_ranges(plan, "KV heads", &RankPlan::kv_heads) +
         shard_ranges(plan, "MLP width", &RankPlan::ffn) +
         shard_ranges(plan, "Experts", &RankPlan::experts);
}

}  // namespace

std::string render_plan_page(const Plan& plan) {
  const std::string places = !plan.ranks.empty()       ? ranks_section(plan)
                             : plan.placements.empty() ? ""
                                                       : blocks_section(plan);
  return fmt::format(
      "{0}<title>{1}: shardfit plan</title>\n<h1>{1}</h1>\n<p>{2}</p>\n<p "
      "class=\"verdict{3}\">{4}</p>\n{5}{6}"
      "<h2>Details</h2>\n<pre>{7}</pre>\n</html>\n",
      kHead, escaped(plan.model), escaped(settings_text(plan)), plan.fits ? "" : " short",
      escaped_lines(verdict_text(plan)), memory_section(plan), places,
      escaped_lines(details_text(plan)));
}

}  // namespace shardfit::cli
