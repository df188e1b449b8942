// The `inspect` and `compress` commands, and their tables.
#include <algorithm>
#include <map>

#include "base/error.h"
#include "base/strings.h"
#include "cli/commands.h"
#include "cli/console.h"
#include "cli/invocation.h"
#include "compress/output/report_json.h"

namespace shardfit::cli {
namespace {

double percent(double part, double whole) {
  return whole > 0 ? 100 * part / whole : 0;
}

Json::Object fields_of(const Counts& counts, Json::Object fields = {}) {
  fields.insert(fields.end(), {{"parameters", counts.parameters},
                               {"quantized_parameters", counts.quantized_parameters},
                               {"zero_parameters", counts.zero_parameters},
                               {"bytes", counts.bytes}});
  return fields;
}

Json::Object fields_of(const Inspection& inspection) {
  Json::Array modules;
  for (const InspectedModule& module : inspection.modules) {
    modules.emplace_back(
        fields_of(module.counts, {{"name", module.name}, {"encoding", module.encoding}}));
  }
  Json::Object fields = fields_of(inspection.total);
  fields.emplace_back("modules", std::move(modules));
  return fields;
}

/// Replaces layer numbers by "*", as in "model.layers.*.mlp.up_proj", so that all layers share a
/// table row.
std::string without_numbers(std::string_view name) {
  std::vector<std::string> segments;
  for (const std::string_view segment : split(name, '.')) {
    segments.push_back(parse_integer(segment) ? "*" : printable(segment));
  }
  return join(segments, ".");
}

/// Groups the modules that have the same `detail` and differ only in layer number. Groups are in
/// order of first appearance.
template <typename Module>
auto group_modules(const std::vector<Module>& modules, std::string Module::*detail) {
  std::vector<std::vector<const Module*>> lines;
  std::map<std::string, size_t> places;
  for (const Module& module : modules) {
    const std::string key = without_numbers(module.name) + " " + module.*detail;
    const auto [place, is_new] = places.emplace(key, lines.size());
    if (is_new) lines.emplace_back();
    lines[place->second].push_back(&module);
  }
  return lines;
}

template <typename Module>
std::string title(const std::vector<const Module*>& line) {
  if (line.size() == 1) return printable(line.front()->name);
  return fmt::format("{} ({})", without_numbers(line.front()->name), line.size());
}

/// Formats a table. The first two columns are left-aligned text, and the rest are right-aligned
/// numbers.
std::string table(const std::vector<std::vector<std::string>>& rows) {
  std::vector<size_t> widths(rows.front().size());
  for (const auto& row : rows) {
    for (size_t i = 0; i < row.size(); ++i) widths[i] = std::max(widths[i], row[i].size());
  }
  std::string text;
  for (const auto& row : rows) {
    std::string line;
    for (size_t i = 0; i < row.size(); ++i) {
      line += i < 2 ? fmt::format("{:<{}}  ", row[i], widths[i])
                    : fmt::format("{:>{}}  ", row[i], widths[i]);
    }
    text.append(trim(line)).append("\n");
  }
  return text;
}

std::string render(const Inspection& inspection) {
  std::vector<std::vector<std::string>> rows = {
      {"module", "encoding", "parameters", "size", "quantized", "zero"}};
  const auto add_row = [&](std::string name, const std::string& encoding, const Counts& counts) {
    rows.push_back({std::move(name), encoding, std::to_string(counts.parameters),
                    format_size(counts.bytes),
                    fmt::format("{:.1f}%", percent(counts.quantized_parameters, counts.parameters)),
                    fmt::format("{:.1f}%", percent(counts.zero_parameters, counts.parameters))});
  };
  for (const auto& line : group_modules(inspection.modules, &InspectedModule::encoding)) {
    Counts sum;
    for (const InspectedModule* module : line) sum += module->counts;
    add_row(title(line), line.front()->encoding, sum);
  }
  add_row("total", "", inspection.total);
  return table(rows);
}

std::string render(const CompressReport& report, const std::string& path) {
  std::vector<std::vector<std::string>> rows = {{"module", "encoding", "size", "largest error"}};
  for (const auto& line : group_modules(report.modules, &CompressedModule::encoding)) {
    uint64_t bytes = 0;
    float error = 0;
    for (const CompressedModule* module : line) {
      bytes += module->bytes;
      error = std::max(error, module->error);
    }
    rows.push_back({title(line), line.front()->encoding, format_size(bytes),
                    fmt::format("{:.2f}%", 100 * error)});
  }
  for (const auto& line : group_modules(report.kept, &KeptModule::reason)) {
    rows.push_back({title(line), "kept: " + line.front()->reason});
  }
  std::string text = table(rows);
  for (const IgnoreMatches& matches : report.ignored) {
    std::vector<KeptModule> modules;
    for (const std::string& name : matches.modules) modules.push_back({name});
    std::vector<std::string> titles;
    for (const auto& line : group_modules(modules, &KeptModule::reason))
      titles.push_back(title(line));
    text += fmt::format("--ignore {} matched {}\n", quote(matches.pattern),
                        titles.empty() ? "nothing" : join(titles, ", "));
  }
  if (const auto& calibration = report.calibration) {
    text += fmt::format(
        "calibrated on {} tokens, with {} fallbacks\n"
        "KL divergence from the original: {:.4f} nats a token, on {} held-out tokens\n",
        calibration->tokens, calibration->fallbacks.size(), calibration->kl_divergence,
        calibration->held_out_tokens);
  }
  return text + fmt::format("wrote {}: {}, {:.1f}% of {}\n", printable(path),
                            format_size(report.bytes), percent(report.bytes, report.source_bytes),
                            format_size(report.source_bytes));
}

}  // namespace

void run_inspect(const Arguments& arguments) {
  const Invocation invocation(arguments);
  const Inspection inspection = invocation.files().inspect(arguments.placement.threads);
  arguments.json ? invocation.print_json(fields_of(inspection)) : print(render(inspection));
}

void run_compress(const Arguments& arguments) {
  const Invocation invocation(arguments);
  const CompressOptions& options = arguments.compress;
  const CompressReport report = invocation.files().compress(options, arguments.placement);
  const std::string path = options.output.string();
  if (!arguments.json) return print(render(report, path));
  Json::Object fields = report_fields(report);
  fields.emplace(fields.begin(), "path", path);
  invocation.print_json(std::move(fields));
}

}  // namespace shardfit::cli
