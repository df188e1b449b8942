#include "cli/commands.h"

#include <fmt/format.h>

#include <csignal>
#include <cstdio>

#include "base/error.h"
#include "base/file.h"
#include "base/strings.h"
#include "cli/console.h"
#include "cli/interrupt.h"
#include "cli/invocation.h"
#include "cli/plan_page.h"
#include "cli/plan_view.h"
#include "shardfit/size.h"

namespace shardfit::cli {
namespace {

void for_each_input(const Arguments& arguments, const std::function<void(Input)>& take) {
  if (arguments.input) return Input::read_rows(*arguments.input, take);
  if (!arguments.prompt) fail("give --prompt TEXT or --input ROWS");
  if (arguments.raw) return take(Input::text(*arguments.prompt));
  if (!arguments.system) return take(Input::prompt(*arguments.prompt));
  take(Input::messages({{"system", *arguments.system}, {"user", *arguments.prompt}}));
}

std::vector<Input> all_inputs(const Arguments& arguments, const ModelFiles& files) {
  files.prepare_generation({}, arguments.generation);  // Reports a bad model or flag first.
  std::vector<Input> inputs;
  for_each_input(arguments, [&](const Input& input) { inputs.push_back(files.tokenized(input)); });
  if (inputs.empty()) fail("{} has no rows", printable(*arguments.input));
  return inputs;
}

Plan plan_generation(const Arguments& arguments, const Invocation& invocation) {
  Workload workload;
  if (arguments.prompt || arguments.input) {
    std::vector<Input> inputs = all_inputs(arguments, invocation.files());
    workload =
        invocation.files().prepare_generation(inputs, arguments.generation, invocation.context());
  }
  workload.for_transformers = arguments.export_device_map.has_value();
  Plan plan = invocation.plan(workload);
  if (plan.fits && arguments.export_device_map) {
    write_file(*arguments.export_device_map, plan.exported_device_map() + "\n");
  }
  return plan;
}

void check_plan_files(const Arguments& arguments, const Invocation& invocation) {
  const auto& map = arguments.export_device_map;
  const auto& html = arguments.html;
  if (map) invocation.check_output_file("--export-device-map", *map, arguments.compress.overwrite);
  if (html) invocation.check_output_file("--html", *html, arguments.compress.overwrite);
  if (map && html &&
      fs::weakly_canonical(fs::absolute(*map)) == fs::weakly_canonical(fs::absolute(*html)))
    fail("--export-device-map and --html name the same file; give each its own");
}

}  // namespace

void run_plan(const Arguments& arguments) {
  const Invocation invocation(arguments);
  const ModelFiles& files = invocation.files();
  check_plan_files(arguments, invocation);
  const Plan plan = arguments.purpose == Purpose::compress
                        ? files.plan_compress(arguments.compress, arguments.placement)
                    : arguments.purpose == Purpose::finetune
                        ? files.plan_finetune(arguments.finetune, arguments.placement)
                        : plan_generation(arguments, invocation);
  if (arguments.purpose == Purpose::finetune) Invocation::print_notes(plan);
  if (arguments.html) write_file(*arguments.html, render_plan_page(plan));
  if (!plan.fits) throw DoesNotFitError(plan);
  print(arguments.json ? plan.to_json() + "\n" : render_plan(plan));
}

void run_download(const Arguments& arguments) {
  const Invocation invocation(arguments);
  const std::string path = invocation.files().download().string();
  arguments.json ? invocation.print_json({{"path", path}}) : print(path + "\n");
}

void run_generate(const Arguments& arguments) {
  const Invocation invocation(arguments);
  const ModelFiles& files = invocation.files();
  std::vector<Input> inputs = all_inputs(arguments, files);
  Model model =
      invocation.load(files.prepare_generation(inputs, arguments.generation, invocation.context()));
  if (arguments.prompt && !arguments.json) {
    model.generate(inputs.front(), arguments.generation, print);
    return print("\n");
  }
  model.generate_each(inputs, arguments.generation, [&](const Generation& generation) {
    arguments.json ? invocation.print_json(generation) : print(generation.text + "\n");
  });
}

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
  Model model = invocation.load(workload);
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
                           {"kv_tokens", plan.kv_tokens},
                           {"predicted_peak_rss_bytes", plan.predicted_peak_rss_bytes}});
  } else {
    print(fmt::format("serving at {}/v1, with a context of {} and a batch of {}\n", server.url(),
                      plan.context, plan.batch));
  }
  model.serve(server);
}

void run_tokenize(const Arguments& arguments) {
  const Invocation invocation(arguments);
  for_each_input(arguments, [&](const Input& input) {
    const std::vector<int32_t> ids = invocation.files().encode(input);
    if (!arguments.json) return print(fmt::format("{}\n", fmt::join(ids, ",")));
    invocation.print_json(
        {{"token_ids", Json::array_of(ids)}, {"decoded", invocation.files().decode(ids)}});
  });
}

void run_logits(const Arguments& arguments) {
  check_in_range("--prefill", arguments.prefill.value_or(0), 0, std::ssize(arguments.tokens));
  const Invocation invocation(arguments);
  invocation.check_output_file("--output", arguments.output, arguments.overwrite);
  Model model =
      invocation.load(invocation.files().prepare_scoring(arguments.tokens, invocation.context()));
  model.save_logits(arguments.tokens, arguments.output, arguments.prefill);
  if (!arguments.json) return;
  invocation.print_json({{"path", arguments.output}, {"tokens", arguments.tokens.size()}},
                        model.recoveries());
}

void run_eval(const Arguments& arguments) {
  if (arguments.plan_file && arguments.baseline) {
    fail("--plan places one model, so it cannot go with --baseline; use --max-memory");
  }
  const Invocation invocation(arguments);
  DatasetOptions options = arguments.dataset_options;
  options.context = invocation.context();
  Dataset dataset(arguments.dataset, invocation.files(), options);

  std::optional<Model> baseline;
  Plan plan;
  if (arguments.baseline) {
    const ModelFiles files(*arguments.baseline, "", console_reporter());
    const auto plans =
        plan_together(invocation.files(), files, arguments.placement, dataset.workload());
    plan = plans.first;
    if (plan.fits) baseline = invocation.load(files, plans.second);
  } else {
    plan = invocation.plan(dataset.workload());
  }
  Model model = invocation.load(invocation.files(), plan);
  const Evaluation result = model.evaluate(std::move(dataset), baseline ? &*baseline : nullptr);
  std::vector<Recovery> recoveries = baseline ? baseline->recoveries() : std::vector<Recovery>();
  std::ranges::copy(model.recoveries(), std::back_inserter(recoveries));

  Json::Object fields = {
      {"perplexity", result.perplexity}, {"tokens", result.tokens}, {"samples", result.samples}};
  std::string text = fmt::format("perplexity           {:.4f} ({} tokens in {} samples)\n",
                                 result.perplexity, result.tokens, result.samples);
  if (const auto& compared = result.comparison) {
    fields.insert(fields.end(), {{"baseline_perplexity", compared->baseline_perplexity},
                                 {"kl_divergence", compared->kl_divergence},
                                 {"top1_agreement", compared->top1_agreement}});
    text += fmt::format(
        "baseline perplexity  {:.4f}\nKL divergence        {:.6f} nats a token\n"
        "top-1 agreement      {:.2f}%\n",
        compared->baseline_perplexity, compared->kl_divergence, 100 * compared->top1_agreement);
  }
  arguments.json ? invocation.print_json(std::move(fields), recoveries) : print(text);
}

void run_bench(const Arguments& arguments) {
  const Invocation invocation(arguments);
  const int64_t context = arguments.bench.context();
  Model model = invocation.load({.context = context, .least_context = context, .new_tokens = 0});
  const BenchResult result = model.bench(arguments.bench);
  if (arguments.json) {
    return invocation.print_json({{"prefill_tokens_per_second", result.prefill_tokens_per_second},
                                  {"decode_tokens_per_second", result.decode_tokens_per_second},
                                  {"bandwidth_share", result.bandwidth_share},
                                  {"read_bytes_per_second", result.read_bytes_per_second},
                                  {"disk_bytes_per_token", result.disk_bytes_per_token},
                                  {"threads", model.plan().threads}},
                                 model.recoveries());
  }
  print(fmt::format(
      "prefill  {:.1f} tokens/s\ndecode   {:.1f} tokens/s, {:.0f}% of the {:.1f} GB/s that {} "
      "threads read\n",
      result.prefill_tokens_per_second, result.decode_tokens_per_second,
      100 * result.bandwidth_share, result.read_bytes_per_second / 1e9, model.plan().threads));
  if (result.disk_bytes_per_token > 0) {
    print(fmt::format("disk     {} a token\n",
                      format_size(static_cast<uint64_t>(result.disk_bytes_per_token))));
  }
}

}  // namespace shardfit::cli
