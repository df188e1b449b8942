#include "cli/arguments.h"

#include "base/error.h"
#include "base/overloaded.h"
#include "base/strings.h"
#include "cli/commands.h"
#include "cli/flags.h"
#include "compress/recipe/stages.h"
#include "plan/options.h"

namespace shardfit::cli {
namespace {

constexpr const char* kOutputGroup = "Output";
constexpr const char* kDataGroup = "Data";
constexpr const char* kCompressionGroup = "Compression";
constexpr const char* kTrainingGroup = "Training";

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

CLI::Option* add_option(Flags& flags, const Option& option, PlacementOptions& options) {
  const std::string& flag = option.flag;
  const auto parsed_by = [&](const std::function<void(const std::string&)>& take) {
    return flags.value(flag, option.value_name, option.help, take);
  };
  const Overloaded add{
      [&](std::vector<std::string>& names) {
        return flags.list(flag, option.help,
                          [&](std::string_view name) { names.emplace_back(name); });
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
      [&](Activations& chosen) {
        return flags.choice(flag, kActivationNames, chosen, option.help);
      },
      [&](std::optional<KvCache>& chosen) {
        return flags.choice(flag, kKvCacheNames, chosen, option.help);
      },
      [&](Speculate& chosen) { return flags.choice(flag, kSpeculateNames, chosen, option.help); },
      [&](auto& number) { return flags.number(flag, number, option.help); }};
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
  flags.number("--max-new-tokens", options.max_new_tokens,
               "Default: the model's max_new_tokens, else 256");
  flags.number("--temperature", options.temperature, "0 is greedy");
  flags.number("--top-k", options.top_k, "Sample among this many tokens; 0 for all");
  flags.number("--top-p", options.top_p, "Sample among the likeliest tokens with this mass");
  flags.number("--min-p", options.min_p, "Drop tokens below this share of the likeliest");
  flags.number("--repetition-penalty", options.repetition_penalty, "1 is none");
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
  flags.choice("--for", {"generate", "compress", "finetune"}, arguments.purpose,
               "The command to plan for; plan takes its flags");
  flags.text("--export-device-map", "FILE", arguments.export_device_map,
             "Write a device_map for transformers");
  flags.text("--html", "FILE", arguments.html, "Also draw the plan, as a web page");
}

void add_logits_flags(Flags& flags, Arguments& arguments) {
  const auto add_token = [&](std::string_view id) {
    arguments.tokens.push_back(parse_number<int32_t>("--tokens", id));
  };
  flags.list("--tokens", "Token ids, such as 1,2,3", add_token)->required();
  flags.number("--prefill", arguments.prefill, "Feed the tokens after the first N one at a time");
  flags.text("--output", "FILE", arguments.output, "Safetensors with F32 logits [tokens, vocab]")
      ->required();
  flags.flag("--overwrite", arguments.overwrite, "Replace an existing output");
}

void add_eval_flags(Flags& flags, Arguments& arguments) {
  DatasetOptions& options = arguments.dataset_options;
  flags.text("--dataset", "FILE", arguments.dataset, "JSON Lines, a JSON array, CSV or plain text")
      ->required();
  flags.number("--max-seq-length", options.max_seq_length, "Default 2048");
  flags.number("--max-samples", options.max_samples, "Default: all");
  flags.text("--baseline", "MODEL", arguments.baseline, "Also compare with this model");
}

void add_bench_flags(Flags& flags, Arguments& arguments) {
  flags.number("--prompt-tokens", arguments.bench.prompt_tokens, "Default 512");
  flags.number("--new-tokens", arguments.bench.new_tokens, "Default 64");
  flags.flag("--after-prompt", arguments.bench.after_prompt,
             "Decode after the prompt, not from an empty context");
  flags.number("--repetitions", arguments.bench.repetitions, "Default 5");
}

void add_chat_flags(Flags& flags, Arguments& arguments) {
  flags.text("--system", "TEXT", arguments.system, "The system message");
}

void add_serve_flags(Flags& flags, Arguments& arguments) {
  ServeOptions& options = arguments.serve;
  flags.text("--host", "ADDRESS", options.host,
             "Default 127.0.0.1, which only this machine reaches");
  flags.number("--port", options.port, "Default 8000; 0 takes any that is free");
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
  flags.number("--shutdown-timeout", options.shutdown_timeout,
               "Seconds that requests have after a signal; default 20");
}

void add_inspect_flags(Flags& flags, Arguments& arguments) {
  flags.number("--threads", arguments.placement.threads, "Default: one for each usable core");
}

void add_save_dtype_flag(Flags& flags, SaveDtype& dtype) {
  flags.choice("--save-dtype", {"auto", "float32", "bfloat16", "float16"}, dtype,
               "auto (default) is the source's dtype, unless rounding would undo the training");
}

void add_output_flags(Flags& flags, Arguments& arguments) {
  CompressOptions& options = arguments.compress;
  flags.group(kOutputGroup);
  flags.text("--output", "DIR", options.output, "The folder to write");
  flags.flag("--overwrite", options.overwrite, "Replace what an existing folder holds");
  flags.size("--max-shard-size", options.max_shard_size, "Default 5GB");
  flags.flag("--resume", options.resume, "Finish a run that was stopped, from what it saved");
  flags.flag("--force", options.force,
             "Write an output that would lose much quality, or that transformers would misread");
}

void add_data_flags(Flags& flags, Arguments& arguments) {
  CompressOptions& options = arguments.compress;
  flags.group(kDataGroup);
  flags.text("--dataset", "FILE", options.dataset, "JSON Lines, a JSON array, CSV or plain text");
  flags.number("--max-seq-length", options.max_seq_length,
               "Default 2048, or 256 for generated calibration text");
  flags.flag("--shuffle,!--no-shuffle", options.shuffle,
             "Draw samples by --seed (default), or take them in order");
  flags.number("--num-calibration-samples", options.num_calibration_samples,
               "Default 128, or 64 for generated calibration text");
  flags.text("--recipe", "FILE", options.recipe, "An llm-compressor or SparseML recipe");
}

void add_compress_flags(Flags& flags, Arguments& arguments) {
  CompressOptions& options = arguments.compress;
  flags.group(kCompressionGroup);
  flags.text("--scheme", "NAME", options.scheme, "A preset, such as W4A16 or FP8_DYNAMIC");
  flags.choice("--format", {"compressed-tensors", "fp8", "mxfp4"}, options.format,
               "The first is the default; mxfp4 is for gpt-oss");
  flags.texts("--ignore", "NAME", options.ignore,
              "A module to leave unquantized, or re:PATTERN; repeatable");
  flags.choice("--method", {"rtn", "gptq"}, options.method,
               "Default: gptq with a data set, else rtn");
  flags.number("--dampening", options.dampening,
               "Hessian dampening; the default depends on the data");
  flags.number("--smoothing", options.smoothing,
               "Apply SmoothQuant with this strength, such as 0.5");
  flags.text("--sparsity", "0.5|2:4", options.sparsity, "Prune this share of the weights");
  flags.choice("--prune-method", {"sparsegpt", "wanda"}, options.prune_method,
               "The first is the default");
  flags.size("--fit", options.fit, "Choose each layer's bits for weight files of this size");
}

void add_training_flags(Flags& flags, Arguments& arguments) {
  FinetuneOptions& options = arguments.finetune;
  flags.group(kTrainingGroup);
  flags.number("--lora-rank", options.lora_rank, "Train an adapter of this rank; default 16");
  flags.number("--lora-alpha", options.lora_alpha, "Default: twice the rank");
  flags.list("--lora-targets", "Such as q_proj,v_proj; default: the blocks' linear layers",
             [&](std::string_view name) { options.lora_targets.emplace_back(trim(name)); });
  flags.flag("--full", options.full, "Train every weight");
  flags.name("--teacher", "MODEL", options.teacher,
             "Distill from this model's logits, not from the data's labels");
  flags.number("--steps", options.steps, "Default: one pass over the data");
  flags.number("--learning-rate", options.learning_rate, "Default 2e-4, or 2e-5 with --full");
  flags.choice("--lr-schedule", {"constant", "linear", "cosine"}, options.lr_schedule,
               "The first is the default");
  flags.number("--warmup-steps", options.warmup_steps, "Default 0");
  flags.number("--weight-decay", options.weight_decay, "Default 0");
  flags.number("--max-grad-norm", options.max_grad_norm, "Default 1; 0 never clips");
  flags.number("--grad-accum", options.grad_accum, "Gradient accumulation steps; default 1");
  flags.flag("--recompute", options.recompute,
             "Use gradient checkpointing, even if all activations would fit");
  flags.number("--save-every", options.save_every, "Steps between checkpoints");
  add_save_dtype_flag(flags, options.save_dtype);
}

void add_merge_flags(Flags& flags, Arguments& arguments) {
  MergeOptions& options = arguments.merge;
  flags.name("--adapter", "DIR", options.adapter, "A PEFT LoRA adapter")->required();
  flags.flag("--fill-zeros", options.fill_zeros, "Allow a pruned model, which comes out dense");
  flags.name("--scheme,--quantize", "NAME", options.scheme,
             "Quantize the result, such as to W4A16");
  flags.number("--group-size", options.group_size, "Weights that share a scale");
  add_save_dtype_flag(flags, options.save_dtype);
}

// Flags that several commands share are parsed into `arguments.compress`. This function copies
// them, `--seed` and `--checks` to the options of the other commands.
void copy_shared_options(Arguments& arguments) {
  const CompressOptions& given = arguments.compress;
  FinetuneOptions& finetune = arguments.finetune;
  finetune.output = arguments.merge.output = given.output;
  finetune.overwrite = arguments.merge.overwrite = given.overwrite;
  finetune.max_shard_size = arguments.merge.max_shard_size = given.max_shard_size;
  finetune.dataset = given.dataset;
  finetune.max_seq_length = given.max_seq_length;
  finetune.shuffle = given.shuffle;
  finetune.num_calibration_samples = given.num_calibration_samples;
  finetune.recipe = given.recipe;
  finetune.resume = arguments.merge.resume = given.resume;
  finetune.force = arguments.merge.force = given.force;
  finetune.checks = arguments.checks.checks;
  arguments.generation.seed = arguments.seed;
  arguments.compress.seed = finetune.seed = arguments.bench.seed = arguments.seed.value_or(0);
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
    if (command.run != run_doctor) {
      flags.text("MODEL", "", arguments.model, "A folder or a hub id")
          ->required()
          ->multi_option_policy(CLI::MultiOptionPolicy::Throw);
      flags.text("--revision", "NAME", arguments.revision,
                 "A branch, tag or commit of a hub model");
    }
    flags.flag("--json", arguments.json, "Print the result as JSON");
    flags.number("--seed", arguments.seed, "Default 0; sampling is random without it");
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
