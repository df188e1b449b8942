#include "cli/arguments.h"

#include <array>

#include "base/error.h"
#include "base/overloaded.h"
#include "base/strings.h"
#include "cli/commands.h"
#include "cli/writing_flags.h"
#include "compress/recipe/stages.h"
#include "plan/options.h"

namespace shardfit::cli {
namespace {

std::map<std::string, uint64_t> parse_budgets(std::string_view text) {
  std::map<std::string, uint64_t> budgets;
  for (const std::string_view entry : split(text, ',')) {
    const std::vector<std::string_view> sides = split(entry, '=');
    if (sides.size() != 2)
      fail("--max-memory: {} must be DEVICE=SIZE, such as cpu=8GiB", quote(entry));
    if (budgets.emplace(trim(sides[0]), parse_size_of("--max-memory", sides[1])).second) continue;
    fail("--max-memory names {} twice", quote(sides[0]));
  }
  return budgets;
}

void add_model_flags(Flags& flags, Arguments& arguments) {
  flags.text("MODEL", "", arguments.model, "A folder or a hub id")
      ->required()
      ->multi_option_policy(CLI::MultiOptionPolicy::Throw);
  flags.text("--revision", "NAME", arguments.revision, "A branch, tag or commit of a hub model");
}

CLI::Option* add_option(Flags& flags, const Option& option, PlacementOptions& options) {
  const std::string& flag = option.flag;
  const auto parsed_by = [&](const std::function<void(const std::string&)>& take) {
    return flags.value(flag, option.value_name, option.help, take);
  };
  const Overloaded add{
      [&](std::vector<std::string>& names) {
        return parsed_by([&](const std::string& given) {
          for (const std::string_view name : split(given, ',')) names.emplace_back(name);
        });
      },
      [&](std::map<std::string, uint64_t>& budgets) {
        return parsed_by([&](const std::string& given) { budgets = parse_budgets(given); });
      },
      [&](std::optional<int>& number) {
        return parsed_by([&](const std::string& given) {
          const bool is_auto = &number == &options.tp && ascii_lower(trim(given)) == "auto";
          number = is_auto ? std::nullopt : std::optional(parse_number<int>(flag, given));
        });
      },
      [&](bool& on) { return flags.flag(flag + ",!--no-" + flag.substr(2), on, option.help); },
      [&](std::string& name) { return flags.name(flag, option.value_name, name, option.help); },
      [&](std::filesystem::path& path) {
        return flags.text(flag, option.value_name, path, option.help);
      },
      [&](int& number) { return flags.number<int>(flag, number, option.help); },
      [&](std::optional<int64_t>& number) {
        return flags.number<int64_t>(flag, number, option.help);
      },
      [&](Activations& chosen) {
        return flags.choice<Activations>(flag, kActivationNames, chosen, option.help);
      },
      [&](std::optional<KvCache>& chosen) {
        return flags.choice<KvCache>(flag, kKvCacheNames, chosen, option.help);
      }};
  return std::visit([&](auto member) { return add(options.*member); }, option.member);
}

void add_placement_flags(Flags& flags, Arguments& arguments) {
  flags.group("Placement");
  std::vector<CLI::Option*> others;
  for (const Option& option : option_table())
    others.push_back(add_option(flags, option, arguments.placement));
  CLI::Option* plan =
      flags.text("--plan", "FILE", arguments.plan_file, "Run what `plan --json` printed");
  for (CLI::Option* other : others) other->excludes(plan);
  flags.flag("--strict", arguments.checks.strict, "Fail on a device fault rather than recover");
  flags.flag("--checks,!--no-checks", arguments.checks.checks,
             "Test (default) or trust the devices and links, at load and for each token");
}

void add_doctor_flags(Flags& flags, Arguments& arguments) {
  for (const Option& option : option_table()) {
    if (option.has(Option::selects_devices)) add_option(flags, option, arguments.placement);
  }
}

void add_sampling_flags(Flags& flags, Arguments& arguments) {
  GenerationOptions& options = arguments.generation;
  flags.group("Generation (defaults come from generation_config.json)");
  flags.number<int64_t>("--max-new-tokens", options.max_new_tokens,
                        "Default: the model's max_new_tokens, else 256");
  flags.number<double>("--temperature", options.temperature, "0 is greedy");
  flags.number<int64_t>("--top-k", options.top_k, "Sample among this many tokens; 0 for all");
  flags.number<double>("--top-p", options.top_p,
                       "Sample among the likeliest tokens with this mass");
  flags.number<double>("--min-p", options.min_p, "Drop tokens below this share of the likeliest");
  flags.number<double>("--repetition-penalty", options.repetition_penalty, "1 is none");
  flags.texts("--stop", "TEXT", options.stop, "Stop generating before this text; repeatable");
  flags.flag("--ignore-eos", options.ignore_eos, "Go on past end-of-sequence tokens");
}

void add_input_flags(Flags& flags, Arguments& arguments) {
  flags.group("Input");
  CLI::Option* prompt =
      flags.text("--prompt", "TEXT", arguments.prompt, "One user turn, through the chat template");
  CLI::Option* raw = flags.flag("--raw", arguments.raw, "Skip the chat template")->needs(prompt);
  flags.text("--system", "TEXT", arguments.system, "A system message before the prompt")
      ->needs(prompt)
      ->excludes(raw);
  flags.text("--input", "ROWS", arguments.input, "JSON Lines; - is standard input")
      ->excludes(prompt);
}

void add_plan_flags(Flags& flags, Arguments& arguments) {
  flags.choice<Purpose>("--for", {"generate", "compress", "finetune"}, arguments.purpose,
                        "The command to plan for; plan takes its flags");
  flags.text("--export-device-map", "FILE", arguments.export_device_map,
             "Write a device_map for transformers");
  flags.text("--html", "FILE", arguments.html, "Also draw the plan, as a web page");
}

void add_logits_flags(Flags& flags, Arguments& arguments) {
  flags
      .value("--tokens", "LIST", "Token ids, such as 1,2,3",
             [&](const std::string& given) {
               for (const std::string_view id : split(given, ',')) {
                 arguments.tokens.push_back(parse_number<int32_t>("--tokens", id));
               }
             })
      ->required();
  flags.number<int64_t>("--prefill", arguments.prefill,
                        "Feed the tokens after the first N one at a time");
  flags.text("--output", "FILE", arguments.output, "Safetensors with F32 logits [tokens, vocab]")
      ->required();
  flags.flag("--overwrite", arguments.overwrite, "Replace an existing output");
}

void add_eval_flags(Flags& flags, Arguments& arguments) {
  DatasetOptions& options = arguments.dataset_options;
  flags.text("--dataset", "FILE", arguments.dataset, "JSON Lines, a JSON array, CSV or plain text")
      ->required();
  flags.number<int64_t>("--max-seq-length", options.max_seq_length, "Default 2048");
  flags.number<int64_t>("--max-samples", options.max_samples, "Default: all");
  flags.text("--baseline", "MODEL", arguments.baseline, "Also compare with this model");
}

void add_bench_flags(Flags& flags, Arguments& arguments) {
  flags.number<int64_t>("--prompt-tokens", arguments.bench.prompt_tokens, "Default 512");
  flags.number<int64_t>("--new-tokens", arguments.bench.new_tokens, "Default 64");
  flags.flag("--after-prompt", arguments.bench.after_prompt,
             "Decode after the prompt, not from an empty context");
  flags.number<int64_t>("--repetitions", arguments.bench.repetitions, "Default 5");
}

void add_chat_flags(Flags& flags, Arguments& arguments) {
  flags.text("--system", "TEXT", arguments.system, "The system message");
}

void add_serve_flags(Flags& flags, Arguments& arguments) {
  ServeOptions& options = arguments.serve;
  flags.text("--host", "ADDRESS", options.host,
             "Default 127.0.0.1, which only this machine reaches");
  flags.number<int>("--port", options.port, "Default 8000; 0 takes any that is free");
  flags.name("--api-key", "KEY", options.api_key,
             "What clients must send; or set SHARDFIT_API_KEY");
  flags.name("--served-model-name", "NAME", options.served_model_name,
             "The model's id in responses; default: MODEL");
  flags.texts("--allow-origin", "ORIGIN", options.allow_origin,
              "A web page that may use the server, or *; repeatable");
  flags.texts("--allow-host", "NAME", options.allow_host,
              "A name by which clients may reach the server, or *; repeatable");
  flags.size("--max-body-size", options.max_body_size,
             "Default 2MiB, and 16 bytes for each token of context");
  flags.number<int>("--shutdown-timeout", options.shutdown_timeout,
                    "Seconds that requests have after a signal; default 20");
}

void add_inspect_flags(Flags& flags, Arguments& arguments) {
  flags.number<int>("--threads", arguments.placement.threads, "Default: one for each usable core");
}

struct Command {
  const char* name;
  const char* help;
  void (*run)(const Arguments&);
  std::vector<void (*)(Flags&, Arguments&)> flag_sets;
};

const std::vector<Command>& commands() {
  static const std::vector<Command> kCommands = {
      {"plan",
       "Show where a model would go, from its headers alone",
       run_plan,
       {add_plan_flags, add_placement_flags, add_input_flags, add_sampling_flags, add_output_flags,
        add_data_flags, add_compress_flags, add_training_flags}},
      {"download", "Fetch a model into the Hugging Face cache", run_download, {}},
      {"generate",
       "Answer a prompt, or a file of them",
       run_generate,
       {add_input_flags, add_sampling_flags, add_placement_flags}},
      {"chat",
       "Talk with a model",
       run_chat,
       {add_chat_flags, add_sampling_flags, add_placement_flags}},
      {"serve", "Answer OpenAI's API over HTTP", run_serve, {add_serve_flags, add_placement_flags}},
      {"tokenize", "Show the token ids that generate would feed", run_tokenize, {add_input_flags}},
      {"logits",
       "Write the logits of some tokens",
       run_logits,
       {add_logits_flags, add_placement_flags}},
      {"eval",
       "Measure perplexity, and divergence from a baseline",
       run_eval,
       {add_eval_flags, add_placement_flags}},
      {"bench",
       "Measure prefill and decode speed",
       run_bench,
       {add_bench_flags, add_placement_flags}},
      {"verify",
       "Compare a placement, block by block, with a run on the CPU alone",
       run_verify,
       {add_placement_flags}},
      {"doctor", "Test and time the devices and their links", run_doctor, {add_doctor_flags}},
      {"inspect", "Count parameters, bytes and zeros, by module", run_inspect, {add_inspect_flags}},
      {"compress",
       "Write a quantized or pruned copy of a model",
       run_compress,
       {add_output_flags, add_compress_flags, add_data_flags, add_training_flags,
        add_placement_flags}},
      {"finetune",
       "Train a LoRA adapter, or the whole model",
       run_finetune,
       {add_output_flags, add_data_flags, add_training_flags, add_placement_flags}},
      {"merge",
       "Add an adapter to a model's weights",
       run_merge,
       {add_merge_flags, add_inspect_flags, add_output_flags}},
  };
  return kCommands;
}

void check_plan_flags(const CLI::App& plan, Purpose purpose) {
  for (const CLI::Option* option : plan.parse_order()) {
    if (option->check_name("--overwrite")) continue;  // It also applies to `--html` and the map.
    const std::string& group = option->get_group();
    const auto require = [&](bool is_for_it, const char* purposes) {
      if (!is_for_it) fail("{} is for plan --for {}", option->get_name(), purposes);
    };
    if (group == kCompressionGroup) require(purpose == Purpose::compress, "compress");
    if (group == kTrainingGroup) require(purpose == Purpose::finetune, "finetune");
    if (group == kOutputGroup || group == kDataGroup)
      require(purpose != Purpose::generate, "compress or finetune");
    if (group == "Input" || group.starts_with("Generation") ||
        option->check_name("--export-device-map") || option->check_name("--plan")) {
      require(purpose == Purpose::generate, "generate");
    }
  }
}

// Redirects `compress` to `finetune` if the recipe has a training stage, and rejects the flags that
// do not apply.
void route_compress(const CLI::App& compress, Arguments& arguments) {
  const bool trains =
      !arguments.compress.recipe.empty() && has_training_stage(arguments.compress.recipe);
  if (trains) arguments.command = run_finetune;
  for (const CLI::Option* option : compress.parse_order()) {
    if (option->get_group() != (trains ? kCompressionGroup : kTrainingGroup)) continue;
    fail("{} {} a --recipe with a training stage", option->get_name(),
         trains ? "cannot go with" : "needs");
  }
}

// Reverses the arguments, as CLI11 expects. "--flag=" becomes "--flag" and "", because CLI11 would
// otherwise take the next argument as the value.
std::vector<std::string> reversed_args(std::span<const std::string> given) {
  std::vector<std::string> args;
  for (const std::string& arg : given) {
    const bool is_empty_flag = arg.starts_with("--") && arg.find('=') == arg.size() - 1;
    args.push_back(arg.substr(0, arg.size() - (is_empty_flag ? 1 : 0)));
    if (is_empty_flag) args.emplace_back();
  }
  std::ranges::reverse(args);
  return args;
}

}  // namespace

Arguments parse_arguments(std::span<const std::string> args) {
  Arguments arguments;
  CLI::App app("Makes a Hugging Face language model fit the devices at hand.", "shardfit");
  app.option_defaults()->take_last();
  app.set_version_flag("--version", "shardfit " SHARDFIT_VERSION);
  app.require_subcommand(0, 1);

  std::vector<std::string> names;
  for (const Command& command : commands()) {
    names.emplace_back(command.name);
    CLI::App& subcommand = *app.add_subcommand(command.name, command.help);
    subcommand.callback([&] {
      arguments.command = command.run;
      const bool writes =
          std::ranges::count(command.flag_sets, &add_output_flags) > 0 && command.run != run_plan;
      if (writes && subcommand.count("--output") == 0) fail("--output is required");
      if (command.run == run_compress) route_compress(subcommand, arguments);
      if (command.run == run_plan) check_plan_flags(subcommand, arguments.purpose);
      if (command.run == run_eval && subcommand.count("--activations") == 0) {
        arguments.placement.activations = Activations::checkpoint;
      }
    });
    Flags flags(subcommand);
    if (command.run != run_doctor) add_model_flags(flags, arguments);
    flags.flag("--json", arguments.json, "Print the result as JSON");
    flags.number<uint64_t>("--seed", arguments.seed, "Default 0; sampling is random without it");
    for (const auto add_flags : command.flag_sets) add_flags(flags, arguments);
  }

  if (!args.empty() && !args[0].starts_with('-') && std::ranges::count(names, args[0]) == 0) {
    fail("{} is not a command; they are {}", quote(args[0]), join(names, ", "));
  }
  try {
    app.parse(reversed_args(args));
  } catch (const CLI::Success& request) {
    std::ostringstream text;
    app.exit(request, text);
    return {.help = text.str()};
  } catch (const CLI::ParseError& error) {
    fail("{}; --help lists the commands and flags", printable(error.what()));
  }
  if (arguments.command == nullptr) fail("name a command: {}; --help says more", join(names, ", "));
  copy_shared_options(arguments);
  return arguments;
}

}  // namespace shardfit::cli
