#include <fmt/core.h>
#include <sys/resource.h>

#include <algorithm>
#include <csignal>
#include <cstdlib>
#include <new>

#include "base/error.h"
#include "base/faults.h"
#include "cli/arguments.h"
#include "cli/commands.h"
#include "cli/console.h"
#include "cli/interrupt.h"
#include "cli/plan_view.h"

namespace shardfit::cli {
namespace {

enum Status { done = 0, failed = 1, bad_input = 2, does_not_fit = 3, failed_check = 4 };

void prepare_process() {
  tidy_up_on_signals();
  // A reader that has left ends us quietly, even if our parent ignores the signal.
  std::signal(SIGPIPE, SIG_DFL);
  // A limit on file sizes is then an error with a message, like a full disk.
  std::signal(SIGXFSZ, SIG_IGN);
  // Each shard stays open.
  if (rlimit files{}; ::getrlimit(RLIMIT_NOFILE, &files) == 0) {
    files.rlim_cur = files.rlim_max;
    ::setrlimit(RLIMIT_NOFILE, &files);
  }
}

Status report(Status status, std::string_view message) {
  say(fmt::format("error: {}\n", message));
  return status;
}

Status run(const Arguments& arguments) {
  try {
    arguments.command != nullptr ? arguments.command(arguments) : print(arguments.help);
    return done;
  } catch (const DoesNotFitError& error) {
    if (arguments.json) print(Json::parse(error.plan().to_json(), "the plan").dump() + "\n");
    say(render_plan(error.plan()));
    return report(does_not_fit, error.what());
  } catch (const ReportedCheckError& error) {
    return report(failed_check, error.what());
  } catch (const CheckError& error) {
    const auto* faulty = dynamic_cast<const FaultError*>(&error);
    Json::Object result{
        {"ok", false},
        {"error", error.what()},
        {"faults", faulty != nullptr ? faults_json(faulty->faults()) : Json::Array()}};
    if (arguments.json) print(Json(std::move(result)).dump() + "\n");
    return report(failed_check, error.what());
  }
}

Status report(const std::exception_ptr& thrown) {
  try {
    std::rethrow_exception(thrown);
  } catch (const InputError& error) {
    return report(bad_input, error.what());
  } catch (const CheckError& error) {
    return report(failed_check, error.what());
  } catch (const std::bad_alloc&) {
    return report(failed, "out of memory; lower --max-memory, --context or --batch");
  } catch (const std::exception& error) {
    return report(failed, error.what());
  }
}

bool has_ranks(const Arguments& arguments) {
  const auto commands = {run_plan, run_generate, run_chat,  run_logits,
                         run_eval, run_bench,    run_verify};
  return std::ranges::count(commands, arguments.command) > 0;
}

Status lead(const Job& job, int argc, char** argv) {
  try {
    const Arguments arguments = parse_arguments(argc, argv);
    const bool works_alone = arguments.command == nullptr || arguments.command == run_compress ||
                             arguments.command == run_finetune;
    if (job.size() > 1 && !works_alone && !has_ranks(arguments)) {
      fail("this command is for one process, but the launcher has started {}", job.size());
    }
    return run(arguments);
  } catch (const std::exception&) {
    return report(std::current_exception());
  }
}

void follow(Job& job, int argc, char** argv) {
  try {
    const Arguments arguments = parse_arguments(argc, argv);
    if (arguments.command == run_compress) {
      ModelFiles(arguments.model, arguments.revision)
          .compress(arguments.compress, arguments.placement);
    } else if (arguments.command == run_finetune) {
      ModelFiles(arguments.model, arguments.revision)
          .finetune(arguments.finetune, arguments.placement);
    } else if (has_ranks(arguments)) {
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
    // Open MPI installs hwloc's plug-ins, which only it has a use for. They load X11 and ICU.
    if (job.size() == 1) ::setenv("HWLOC_PLUGINS_PATH", "", 0);
    if (job.rank() == 0) return job.end(lead(job, argc, argv));
    follow(job, argc, argv);
    return job.end();
  } catch (const std::exception&) {
    return report(std::current_exception());
  }
}
