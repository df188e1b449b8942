#include "base/error.h"
#include "base/strings.h"
#include "cli/commands.h"
#include "cli/console.h"
#include "cli/invocation.h"

namespace shardfit::cli {

void run_serve(const Arguments& arguments) {
  ServeOptions options = arguments.serve;
  if (options.api_key.empty()) options.api_key = environment("SHARDFIT_API_KEY").value_or("");
  Server server(options);  // A port that is taken shows before the model is loaded.
  if (!server.is_local() && options.api_key.empty()) {
    console_reporter().warn(
        fmt::format("anyone who can reach {} can use the model; set --api-key", server.url()));
  }
  const Invocation invocation(arguments);
  Model model =
      invocation.load(invocation.files(), invocation.plan(invocation.files().prepare_serving()));
  const Plan& plan = model.plan();
  if (arguments.json) {
    invocation.print_json(
        {{"url", server.url()}, {"context", plan.context}, {"batch", plan.batch}});
  } else {
    print(fmt::format("serving at {}/v1, with a context of {} and a batch of {}\n", server.url(),
                      plan.context, plan.batch));
  }
  model.serve(server);
}

}  // namespace shardfit::cli
