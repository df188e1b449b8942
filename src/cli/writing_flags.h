// The flags of the commands that write a model or an adapter: compress, finetune and merge.
#pragma once

#include "cli/arguments.h"
#include "cli/flags.h"

namespace shardfit::cli {

constexpr const char* kOutputGroup = "Output";
constexpr const char* kDataGroup = "Data";
constexpr const char* kCompressionGroup = "Compression";
constexpr const char* kTrainingGroup = "Training";

void add_output_flags(Flags& flags, Arguments& arguments);
void add_data_flags(Flags& flags, Arguments& arguments);
void add_compress_flags(Flags& flags, Arguments& arguments);
void add_training_flags(Flags& flags, Arguments& arguments);
void add_merge_flags(Flags& flags, Arguments& arguments);

/// Flags that several commands share are parsed into `arguments.compress`. This function copies
/// them, `--seed` and `--checks` to the options of the other commands.
void copy_shared_options(Arguments& arguments);

}  // namespace shardfit::cli
