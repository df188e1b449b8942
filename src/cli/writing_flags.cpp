#include "cli/writing_flags.h"

namespace shardfit::cli {
namespace {

void add_save_dtype_flag(Flags& flags, SaveDtype& dtype) {
  flags.choice<SaveDtype>(
      "--save-dtype", {"auto", "float32", "bfloat16", "float16"}, dtype,
      "auto (default) is the source's dtype, unless rounding would undo the training");
}

}  // namespace

void add_output_flags(Flags& flags, Arguments& arguments) {
  CompressOptions& options = arguments.compress;
  flags.group(kOutputGroup);
  flags.text("--output", "DIR", options.output, "The folder to write");
  flags.flag("--overwrite", options.overwrite, "Replace what an existing folder holds");
  flags.size("--max-shard-size", options.max_shard_size, "Default 5GB");
  flags.flag("--resume", options.resume, "Finish a run that was stopped, from what it saved");
  flags.flag("--force", options.force,
             "Write the output even if it would lose much of the model's quality");
}

void add_data_flags(Flags& flags, Arguments& arguments) {
  CompressOptions& options = arguments.compress;
  flags.group(kDataGroup);
  flags.text("--dataset", "FILE", options.dataset, "JSON Lines, a JSON array, CSV or plain text");
  flags.number<int64_t>("--max-seq-length", options.max_seq_length,
                        "Default 2048, or 256 for generated calibration text");
  flags.flag("--shuffle,!--no-shuffle", options.shuffle,
             "Draw samples by --seed (default), or take them in order");
  flags.number<int64_t>("--num-calibration-samples", options.num_calibration_samples,
                        "Default 128, or 64 for generated calibration text");
  flags.text("--recipe", "FILE", options.recipe, "An llm-compressor or SparseML recipe");
}

void add_compress_flags(Flags& flags, Arguments& arguments) {
  CompressOptions& options = arguments.compress;
  flags.group(kCompressionGroup);
  flags.text("--scheme", "NAME", options.scheme, "A preset, such as W4A16 or FP8_DYNAMIC");
  flags.choice<CompressedFormat>("--format", {"compressed-tensors", "fp8", "mxfp4"}, options.format,
                                 "The first is the default; mxfp4 is for gpt-oss");
  flags.texts("--ignore", "NAME", options.ignore,
              "A module to leave unquantized, or re:PATTERN; repeatable");
  flags.choice<CompressMethod>("--method", {"rtn", "gptq"}, options.method,
                               "Default: gptq with a data set, else rtn");
  flags.number<double>("--dampening", options.dampening,
                       "Hessian dampening; the default depends on the data");
  flags.number<double>("--smoothing", options.smoothing,
                       "Apply SmoothQuant with this strength, such as 0.5");
  flags.text("--sparsity", "0.5|2:4", options.sparsity, "Prune this share of the weights");
  flags.choice<PruneMethod>("--prune-method", {"sparsegpt", "wanda"}, options.prune_method,
                            "The first is the default");
  flags.size("--fit", options.fit, "Choose each layer's bits for weight files of this size");
}

void add_training_flags(Flags& flags, Arguments& arguments) {
  FinetuneOptions& options = arguments.finetune;
  flags.group(kTrainingGroup);
  flags.number<int64_t>("--lora-rank", options.lora_rank,
                        "Train an adapter of this rank; default 16");
  flags.number<double>("--lora-alpha", options.lora_alpha, "Default: twice the rank");
  flags.value("--lora-targets", "LIST", "Such as q_proj,v_proj; default: the blocks' linear layers",
              [&](const std::string& given) {
                for (const std::string_view name : split(given, ','))
                  options.lora_targets.emplace_back(trim(name));
              });
  flags.flag("--full", options.full, "Train every weight");
  flags.name("--teacher", "MODEL", options.teacher,
             "Distill from this model's logits, not from the data's labels");
  flags.number<int64_t>("--steps", options.steps, "Default: one pass over the data");
  flags.number<double>("--learning-rate", options.learning_rate,
                       "Default 2e-4, or 2e-5 with --full");
  flags.choice<LrSchedule>("--lr-schedule", {"constant", "linear", "cosine"}, options.lr_schedule,
                           "The first is the default");
  flags.number<int64_t>("--warmup-steps", options.warmup_steps, "Default 0");
  flags.number<double>("--weight-decay", options.weight_decay, "Default 0");
  flags.number<double>("--max-grad-norm", options.max_grad_norm, "Default 1; 0 never clips");
  flags.number<int64_t>("--grad-accum", options.grad_accum,
                        "Gradient accumulation steps; default 1");
  flags.flag("--recompute", options.recompute,
             "Use gradient checkpointing, even if all activations would fit");
  flags.number<int64_t>("--save-every", options.save_every, "Steps between checkpoints");
  add_save_dtype_flag(flags, options.save_dtype);
}

void add_merge_flags(Flags& flags, Arguments& arguments) {
  MergeOptions& options = arguments.merge;
  flags.name("--adapter", "DIR", options.adapter, "A PEFT LoRA adapter")->required();
  flags.flag("--fill-zeros", options.fill_zeros, "Allow a pruned model, which comes out dense");
  flags.name("--scheme,--quantize", "NAME", options.scheme,
             "Quantize the result, such as to W4A16");
  flags.number<int64_t>("--group-size", options.group_size, "Weights that share a scale");
  add_save_dtype_flag(flags, options.save_dtype);
}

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

}  // namespace shardfit::cli
