#pragma once

#include <optional>

#include "base/json.h"
#include "cli/arguments.h"
#include "cli/console.h"

namespace shardfit::cli {

/// One line of `generate --json`.
Json::Object generation_fields(const Generation& generation);

/// What all commands start from: the model's files, and the plan of `--plan` if there is one.
class Invocation {
 public:
  explicit Invocation(const Arguments& arguments, Reporter reporter = console_reporter());

  const ModelFiles& files() const { return files_; }
  const std::optional<Plan>& given() const { return given_; }
  /// The context that the user has fixed, by `--context` or by `--plan`.
  std::optional<int64_t> context() const;

  /// The given plan, or else a new one.
  Plan choose_plan(const Workload& workload) const;
  /// With its notes announced.
  Plan plan(const Workload& workload) const;
  static void announce(const Plan& plan);
  /// Shows a plan that does more than put all on one device.
  static void show(const Plan& plan);
  /// Shows it, and loads it.
  Model load(const ModelFiles& files, const Plan& plan) const;

  /// Prints one line of JSON, which records the model's commit too.
  void print_json(Json::Object fields) const;
  /// With the recoveries of the model that gave the result.
  void print_json(Json::Object fields, std::span<const Recovery> recoveries) const;
  void print_json(const Generation& generation) const { print_json(generation_fields(generation)); }

 private:
  const Arguments& arguments_;
  ModelFiles files_;
  std::optional<Plan> given_;
};

}  // namespace shardfit::cli
