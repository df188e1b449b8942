// The `verify` and `doctor` commands.
#include "base/error.h"
#include "base/strings.h"
#include "cli/commands.h"
#include "cli/console.h"
#include "cli/invocation.h"
#include "shardfit/size.h"

namespace shardfit::cli {
namespace {

std::string giga(const std::optional<double>& rate, const char* unit) {
  return rate ? fmt::format("{:.1f} {}", *rate / 1e9, unit) : "-";
}

std::string render(const Verification& found) {
  if (found.blocks.empty()) return "";
  std::string text = fmt::format("{:<32} {:<12} {}\n", "module", "device", "relative error");
  for (const BlockError& block : found.blocks) {
    const bool is_first = found.first_divergence && found.first_divergence->module == block.module;
    text += fmt::format("{:<32} {:<12} {:.1e}{}\n", printable(block.module), block.device,
                        block.error, is_first ? "  <- the first divergence" : "");
  }
  text += fmt::format(
      "\nOver {} tokens, the logits differ from a run on the CPU alone by at most "
      "{:.1e}.\n",
      found.tokens, found.max_logit_error.value_or(0));
  return text + (found.ok() ? "The placement gives the right results.\n" : "");
}

std::string render(const Checkup& found) {
  std::string text = fmt::format("{:<12} {:<7} {:>11} {:>13} {:>17}\n", "device", "test", "budget",
                                 "reads", "matmul");
  for (const DeviceReport& device : found.devices) {
    text += fmt::format("{:<12} {:<7} {:>11} {:>13} {:>17}\n", device.name,
                        device.ok ? "passed" : "FAILED", format_size(device.budget_bytes),
                        giga(device.read_bytes_per_second, "GB/s"), giga(device.flops, "GFLOP/s"));
  }
  if (!found.links.empty())
    text += fmt::format("\n{:<24} {:<7} {:>13}\n", "link", "test", "copies");
  for (const LinkReport& link : found.links) {
    text += fmt::format("{:<24} {:<7} {:>13}{}\n", link.from + " to " + link.to,
                        link.ok ? "passed" : "FAILED", giga(link.bytes_per_second, "GB/s"),
                        !link.ok && link.bytes_per_second ? " through the host" : "");
  }
  if (const std::optional<DiskReport>& disk = found.disk) {
    text += fmt::format("\nThe disk of {} reads {} {}.\n", printable(disk->folder),
                        giga(disk->read_bytes_per_second, "GB/s"),
                        disk->is_direct ? "with direct I/O" : "through the page cache");
  }
  const MachineLimits& limits = found.limits;
  const std::string quota =
      limits.cpu_quota ? fmt::format("a cgroup quota of {}", *limits.cpu_quota) : "no cgroup quota";
  return text +
         fmt::format(
             "\nmemory           {} ({})\ncores            {}, with {}\nNUMA nodes       {}\n"
             "instruction set  {}\nGPU driver       {}\nNCCL             {}\n"
             "MPI              {}\nBLAS             {}\n",
             format_size(limits.memory_bytes), printable(limits.memory_source), limits.cores, quota,
             limits.numa_nodes, limits.instruction_set, limits.driver, limits.nccl, limits.mpi,
             limits.blas);
}

}  // namespace

void run_verify(const Arguments& arguments) {
  const Invocation invocation(arguments);
  const Plan plan = invocation.plan(invocation.files().prepare_verification(arguments.placement));
  Invocation::print_if_split(plan);
  const Verification found = invocation.files().verify(plan);
  if (arguments.json) {
    invocation.print_json(*Json::parse(found.to_json(), "the result").get_if<Json::Object>());
  } else {
    print(render(found));
  }
  if (!found.ok()) throw ReportedCheckError(join(found.symptoms, "; "));
}

void run_doctor(const Arguments& arguments) {
  const Checkup found = doctor(arguments.placement, console_reporter());
  print(arguments.json ? found.to_json() + "\n" : render(found));
  if (!found.ok()) throw ReportedCheckError(join(found.symptoms, "; "));
}

}  // namespace shardfit::cli
