// The `serve` command.
#include <csignal>
#include <cstdio>

#include "base/error.h"
#include "base/strings.h"
#include "cli/commands.h"
#include "cli/console.h"
#include "cli/interrupt.h"
#include "cli/invocation.h"

namespace shardfit::cli {

void run_serve(const Arguments& arguments) {
  ServeOptions options = arguments.serve;
  if (options.api_key.empty()) options.api_key = environment("SHARDFIT_API_KEY").value_or("");
  Server server(options);  // Binding first reports a busy port before the model is loaded.
  if (!server.is_local() && options.api_key.empty()) {
    console_reporter().warn(
        fmt::format("anyone who can reach {} can use the model; set --api-key", server.url()));
  }
  const Invocation invocation(arguments);
  const std::optional<Plan>& saved_plan = invocation.saved_plan();
  const Workload workload = invocation.files().prepare_serving(
      options, invocation.context(), saved_plan ? saved_plan->batch : arguments.placement.batch);
  Model model = invocation.load(invocation.files(), invocation.plan(workload));
  const Plan& plan = model.plan();
  const std::string notice =
      fmt::format("stopping: requests have up to {} s to finish; signal again to end now\n",
                  options.shutdown_timeout);
  const GracefulStop graceful([&] {
    server.drain();
    std::signal(SIGPIPE, SIG_IGN);  // Ctrl-C has also ended any `tee` that reads our messages.
    std::fputs(notice.c_str(), stderr);
  });
  if (arguments.json) {
    invocation.print_json({{"url", server.url()},
                           {"context", plan.context},
                           {"batch", plan.batch},
                           {"predicted_peak_rss_bytes", plan.predicted_peak_rss_bytes}});
  } else {
    print(fmt::format("serving at {}/v1, with a context of {} and a batch of {}\n", server.url(),
                      plan.context, plan.batch));
  }
  model.serve(server);
}

}  // namespace shardfit::cli
