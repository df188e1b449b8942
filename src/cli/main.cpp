// The entry point of the shardfit program. Under an MPI launcher, rank 0 runs the command and the
// other ranks follow it.
#include <sys/resource.h>
#include <unistd.h>

#include <algorithm>
#include <csignal>
#include <cstdlib>

#include "base/error.h"
#include "cli/arguments.h"
#include "cli/commands.h"
#include "cli/console.h"
#include "cli/failure.h"
#include "cli/interrupt.h"
#include "cli/plan_view.h"
#include "distributed/mpi/mpi_transport.h"

namespace shardfit::cli {
namespace {

constexpr int kSecondsToEndJob = 5;

void prepare_process() {
  // OpenBLAS would start threads that we never use, and map a large buffer for each.
  ::setenv("OPENBLAS_NUM_THREADS", "1", 1);
  start_signal_thread();
  // A closed output pipe terminates the process quietly, even if the parent ignores SIGPIPE.
  std::signal(SIGPIPE, SIG_DFL);
  // Exceeding the file size limit then gives an error message, as a full disk does.
  std::signal(SIGXFSZ, SIG_IGN);
  // Every safetensors shard stays open, so the limit on open files is raised.
  if (rlimit files{}; ::getrlimit(RLIMIT_NOFILE, &files) == 0) {
    files.rlim_cur = files.rlim_max;
    ::setrlimit(RLIMIT_NOFILE, &files);
  }
}

Status report(const std::exception_ptr& thrown, bool as_json = false) {
  const Failure failure = failure_of(thrown);
  if (as_json && failure.result) print(failure.result->dump() + "\n");
  print_message("error", failure.message);
  return failure.status;
}

Status run(const Arguments& arguments) {
  try {
    arguments.command != nullptr ? arguments.command(arguments) : print(arguments.help);
    return done;
  } catch (const DoesNotFitError& error) {
    print_stderr(render_plan(error.plan()));
    return report(std::current_exception(), arguments.json);
  } catch (const CheckError&) {
    return report(std::current_exception(), arguments.json);
  }
}

bool has_ranks(const Arguments& arguments) {
  const auto commands = {run_plan,   run_generate, run_chat,  run_serve,
                         run_logits, run_eval,     run_bench, run_verify};
  return std::ranges::count(commands, arguments.command) > 0;
}

Status run_leader(const Job& job, std::span<const std::string> args) {
  try {
    const Arguments arguments = parse_arguments(args);
    const bool works_alone = arguments.command == nullptr || arguments.command == run_compress ||
                             arguments.command == run_finetune;
    if (job.size() > 1 && !works_alone && !has_ranks(arguments)) {
      fail("this command is for one process, but the launcher has started {}", job.size());
    }
    if (job.size() == 1 && (arguments.placement.tp != 1 || arguments.placement.pp != 1))
      mpi::check_launcher();
    return run(arguments);
  } catch (const std::exception&) {
    return report(std::current_exception());
  }
}

void run_follower(Job& job, std::span<const std::string> args) {
  try {
    const Arguments arguments = parse_arguments(args);
    if (arguments.command == run_compress) {
      ModelFiles(arguments.model, arguments.revision)
          .compress(arguments.compress, arguments.placement);
    } else if (arguments.command == run_finetune) {
      follow_finetune(arguments);
    } else if (has_ranks(arguments)) {
      // A launcher signals every rank, and rank 0 needs the others to finish its requests.
      std::optional<GracefulStop> graceful;
      if (arguments.command == run_serve)
        graceful.emplace([&] { ::alarm(arguments.serve.shutdown_timeout + kSecondsToEndJob); });
      job.follow(
          ModelFiles(arguments.model, arguments.revision), arguments.placement,
          arguments.plan_file ? std::optional(Plan::read(*arguments.plan_file)) : std::nullopt);
    }
  } catch (const std::exception&) {
    job.report(std::current_exception());
  }
}

}  // namespace
}  // namespace shardfit::cli

int main(int argc, char** argv) {
  using namespace shardfit::cli;
  prepare_process();
  try {
    shardfit::Job job([](const std::exception_ptr& error) { std::_Exit(report(error)); });
    // Open MPI installs hwloc plug-ins that load X11 and ICU. Only MPI needs them.
    if (job.size() == 1) ::setenv("HWLOC_PLUGINS_PATH", "", 0);
    const std::vector<std::string> args(argv + std::min(argc, 1), argv + argc);
    if (job.rank() != 0) run_follower(job, args);
    const int status = job.end(job.rank() == 0 ? run_leader(job, args) : done);
    if (status == done) end_if_signalled();
    return status;
  } catch (const std::exception&) {
    return report(std::current_exception());
  }
}
