#include <fmt/core.h>
#include <sys/resource.h>

#include <csignal>
#include <new>

#include "base/json.h"
#include "cli/arguments.h"
#include "cli/console.h"
#include "cli/plan_view.h"

namespace shardfit::cli {
namespace {

enum Status { done = 0, failed = 1, bad_input = 2, does_not_fit = 3, failed_check = 4 };

void prepare_process() {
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
    if (arguments.command != nullptr) arguments.command(arguments);
    return done;
  } catch (const DoesNotFitError& error) {
    if (arguments.json) print(Json::parse(error.plan().to_json(), "the plan").dump() + "\n");
    say(render_plan(error.plan()));
    return report(does_not_fit, error.what());
  } catch (const CheckError& error) {
    Json::Object result{{"ok", false}, {"error", error.what()}};
    if (const auto* lost = dynamic_cast<const DeviceLostError*>(&error)) {
      const Json fault = Json::Object{{"kind", "lost"}, {"device", lost->device()}};
      result.emplace_back("faults", Json::Array(1, fault));
    }
    if (arguments.json) print(Json(std::move(result)).dump() + "\n");
    return report(failed_check, error.what());
  }
}

}  // namespace
}  // namespace shardfit::cli

int main(int argc, char** argv) {
  using namespace shardfit::cli;
  prepare_process();
  try {
    return run(parse_arguments(argc, argv));
  } catch (const shardfit::InputError& error) {
    return report(bad_input, error.what());
  } catch (const std::bad_alloc&) {
    return report(failed, "out of memory; lower --max-memory, --context or --batch");
  } catch (const std::exception& error) {
    return report(failed, error.what());
  }
}
