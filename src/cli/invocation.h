// The steps that most subcommands share: opening the model's files, planning, loading and printing
// JSON.
#pragma once

#include <optional>

#include "base/json.h"
#include "cli/arguments.h"
#include "cli/console.h"

namespace shardfit::cli {

/// Returns the fields of one output line of `generate --json`.
Json::Object generation_fields(const Generation& generation);

/// Holds the model's files, and the saved plan from `--plan` if there is one.
class Invocation {
 public:
  explicit Invocation(const Arguments& arguments, Reporter reporter = console_reporter());

  const ModelFiles& files() const { return files_; }
  const std::optional<Plan>& saved_plan() const { return saved_plan_; }
  /// Returns the context length that the user set with `--context` or `--plan`, if any.
  std::optional<int64_t> context() const;

  /// Returns the saved plan after checking it against `workload`. Without `--plan`, it makes a new
  /// plan.
  Plan choose_plan(const Workload& workload) const;
  /// Like `choose_plan`, but also prints the plan's notes.
  Plan plan(const Workload& workload) const;
  static void print_notes(const Plan& plan);
  /// Prints the plan to standard error if it uses several devices or disk offload. A plan that does
  /// not fit is not printed.
  static void print_if_split(const Plan& plan);
  Model load(const ModelFiles& files, const Plan& plan) const;
  Model load(const Workload& workload) const { return load(files_, plan(workload)); }

  /// Throws InputError if `path` exists and `overwrite` is not set. Even with `overwrite`, it
  /// throws if writing `path` would replace or add a file of the model, its adapter or its teacher.
  void check_output_file(std::string_view flag, const std::string& path, bool overwrite) const;

  /// Prints one line of JSON, and adds the model's commit to it.
  void print_json(Json::Object fields) const;
  /// Like the overload above, but also lists the recoveries from device faults.
  void print_json(Json::Object fields, std::span<const Recovery> recoveries) const;
  void print_json(const Generation& generation) const { print_json(generation_fields(generation)); }

 private:
  const std::string& adapter() const {
    return saved_plan_ ? saved_plan_->adapter : arguments_.placement.adapter;
  }

  const Arguments& arguments_;
  ModelFiles files_;
  std::optional<Plan> saved_plan_;
};

}  // namespace shardfit::cli
