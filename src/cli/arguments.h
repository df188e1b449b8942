// Parses the command line into the options of every subcommand.
#pragma once

#include <optional>
#include <span>
#include <string>
#include <vector>

#include "shardfit/shardfit.h"

namespace shardfit::cli {

/// The value of `plan --for`.
enum class Purpose { generate, compress, finetune };

/// Each command reads only the members that apply to it.
struct Arguments {
  void (*command)(const Arguments&) = nullptr;
  std::string help;  ///< Output of `--help` or `--version`. If it is not empty, `command` is null.
  std::string model;
  std::string revision;
  bool json = false;
  std::optional<uint64_t> seed;

  PlacementOptions placement;
  CheckOptions checks;
  std::optional<std::string> plan_file;
  std::optional<std::string> export_device_map;
  std::optional<std::string> html;
  Purpose purpose = Purpose::generate;

  std::optional<std::string> prompt;
  std::optional<std::string> system;
  std::optional<std::string> input;
  bool raw = false;
  GenerationOptions generation;

  std::vector<int32_t> tokens;
  std::optional<int64_t> prefill;
  std::string output;
  bool overwrite = false;

  std::string dataset;
  DatasetOptions dataset_options;
  std::optional<std::string> baseline;

  ServeOptions serve;
  BenchOptions bench;
  CompressOptions compress;
  FinetuneOptions finetune;
  MergeOptions merge;
};

/// Parses the arguments that follow the program name. Throws InputError for bad usage.
Arguments parse_arguments(std::span<const std::string> args);

}  // namespace shardfit::cli
