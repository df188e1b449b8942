#include "base/error.h"
#include "base/strings.h"
#include "cli/commands.h"
#include "cli/console.h"
#include "cli/invocation.h"

namespace shardfit::cli {

void run_finetune(const Arguments& arguments) {
  const Invocation invocation(arguments);
  const FinetuneOptions& options = arguments.finetune;
  const FinetuneListener listener{
      [](const Plan& plan) {
        Invocation::announce(plan);
        Invocation::show(plan);
      },
      [&](const TrainingStep& step) {
        if (arguments.json) {
          return invocation.print_json({{"step", step.step},
                                        {"loss", step.loss},
                                        {"grad_norm", step.grad_norm},
                                        {"tokens", step.tokens},
                                        {"learning_rate", step.learning_rate},
                                        {"seconds", step.seconds}});
        }
        print(
            fmt::format("step {}/{}  loss {:.4f}  gradient norm {:.3g}  {} tokens, {:.0f} a second "
                        " {:.0f} s left\n",
                        step.step, step.steps, step.loss, step.grad_norm, step.tokens,
                        static_cast<double>(step.tokens) / step.seconds,
                        static_cast<double>(step.steps - step.step) * step.seconds));
      }};
  const FinetuneReport report =
      invocation.given() ? invocation.files().finetune(options, *invocation.given(), listener)
                         : invocation.files().finetune(options, arguments.placement, listener);
  const std::string path = printable(options.output.string());
  say(report.adapter.empty() ? fmt::format("wrote {}\n", path)
                             : fmt::format("wrote {}; run the model with --adapter {}\n", path,
                                           printable(report.adapter.string())));
}

void run_merge(const Arguments& arguments) {
  const Invocation invocation(arguments);
  invocation.files().merge(arguments.merge, arguments.placement.threads);
  const std::string path = arguments.merge.output.string();
  arguments.json ? invocation.print_json({{"path", path}})
                 : print(fmt::format("wrote {}\n", printable(path)));
}

}  // namespace shardfit::cli
