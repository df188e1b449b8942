// The `finetune` and `merge` commands.
#include <atomic>
#include <csignal>
#include <optional>

#include "base/error.h"
#include "base/strings.h"
#include "checkpoint/formats/adapter_files.h"
#include "cli/commands.h"
#include "cli/console.h"
#include "cli/interrupt.h"
#include "cli/invocation.h"

namespace shardfit::cli {

namespace {

/// Makes training save a checkpoint and stop when a signal arrives or the log can no longer be
/// written. This applies from the first optimizer step until the output is published.
class CheckpointOnStop {
 public:
  void attach(FinetuneListener& listener) {
    listener.should_stop = [this] {
      if (!graceful_) {
        graceful_.emplace([this] { is_asked_ = true; });
        std::signal(SIGPIPE, SIG_IGN);  // Ctrl-C also ends the reader of a pipe.
      }
      return is_asked_.load();
    };
    listener.on_step = [this, show = listener.on_step](const TrainingStep& step) {
      try {
        if (show) show(step);
      } catch (const IoError&) {
        log_error_ = std::current_exception();
        is_asked_ = true;
      }
    };
    listener.on_saved = [this] { end_if_asked(); };
  }

  void end_if_asked() {
    graceful_.reset();
    end_if_signalled();
    if (log_error_) std::rethrow_exception(log_error_);
  }

 private:
  std::atomic<bool> is_asked_ = false;
  std::exception_ptr log_error_;
  std::optional<GracefulStop> graceful_;
};

}  // namespace

void follow_finetune(const Arguments& arguments) {
  CheckpointOnStop on_stop;
  FinetuneListener listener;
  on_stop.attach(listener);
  ModelFiles(arguments.model, arguments.revision)
      .finetune(arguments.finetune, arguments.placement, listener);
}

void run_finetune(const Arguments& arguments) {
  const Invocation invocation(arguments);
  const FinetuneOptions& options = arguments.finetune;
  FinetuneListener listener{
      [](const Plan& plan) {
        Invocation::print_notes(plan);
        Invocation::print_if_split(plan);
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
  CheckpointOnStop on_stop;
  on_stop.attach(listener);
  const FinetuneReport report =
      invocation.saved_plan()
          ? invocation.files().finetune(options, *invocation.saved_plan(), listener)
          : invocation.files().finetune(options, arguments.placement, listener);
  if (!report.checkpoint.empty()) {
    print_stderr(
        fmt::format("stopped after step {} and saved {}; the same command with --resume goes on\n",
                    report.steps, printable(report.checkpoint.string())));
    on_stop.end_if_asked();
    fail<Error>("another rank was told to stop");
  }
  const std::string path = printable(options.output.string());
  const PlacementOptions& placement = arguments.placement;
  const std::string flags =
      AdapterBaseModel{"", placement.quantize, placement.quantize_head, placement.group_size}
          .flags();
  print_stderr(report.adapter.empty() ? fmt::format("wrote {}\n", path)
                                      : fmt::format("wrote {}; run the model with {}--adapter {}\n",
                                                    path, flags.empty() ? "" : flags + " ",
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
