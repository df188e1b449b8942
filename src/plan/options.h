// The table of placement options. It drives the command line, a plan's JSON, the checks between
// ranks and the warnings about unused flags.
#pragma once

#include <algorithm>
#include <span>
#include <variant>

#include "base/json.h"
#include "base/strings.h"
#include "shardfit/plan.h"
#include "shardfit/reporter.h"

namespace shardfit {

// The values of `--activations` and `--kv-cache`, in the order of `Activations` and `KvCache`.
inline const std::vector<std::string> kActivationNames = {"auto", "float", "checkpoint"};
inline const std::vector<std::string> kKvCacheNames = {"f32", "16", "8"};
// The names of the values of `Speculate`, `DraftMethod` and `Substitutes`.
inline const std::vector<std::string> kSpeculateNames = {"auto", "off", "ngram", "substitute",
                                                         "mtp"};
inline const std::vector<std::string> kDraftMethodNames = {"ngram", "substitute", "draft_model",
                                                           "mtp"};
inline const std::vector<std::string> kSubstitutesNames = {"none", "offloaded", "all"};

/// Sets `value` to the enumerator that `field` names.
template <typename Enum>
void read_choice(const JsonField& field, const std::vector<std::string>& names, Enum& value) {
  const auto found = std::ranges::find(names, field.string());
  if (found == names.end()) field.reject("must be one of " + join(names, ", "));
  value = static_cast<Enum>(found - names.begin());
}

struct Option {
  enum Trait : unsigned {
    selects_devices = 1,  ///< `shardfit doctor` also accepts the flag.
    changes_weights = 2,  ///< The flag does not apply to the `--baseline` model.
    same_on_all_ranks = 4,
    unused_by_rounding = 8,  ///< `compress` ignores the flag when it uses round-to-nearest.
    unused_by_calibration = 16,
    unused_by_training = 32,
  };
  template <typename... Types>
  using Member = std::variant<Types PlacementOptions::*...>;
  template <typename... Types>
  using PlanMember = std::variant<std::monostate, Types Plan::*...>;

  std::string flag;
  const char* value_name;
  const char* help;
  unsigned traits;
  Member<std::vector<std::string>, std::map<std::string, uint64_t>, bool, std::string,
         std::filesystem::path, int, std::optional<int>, std::optional<int64_t>, Activations,
         std::optional<KvCache>, Speculate>
      member;
  /// The member of `Plan` that records the option's final value, or `monostate` if none does.
  PlanMember<bool, std::string, int, int64_t, std::optional<int64_t>, Activations, KvCache,
             Speculate>
      in_plan;
  const char* json_key = nullptr;  ///< The option's key at the top level of a plan's JSON, or null.
  int64_t min = 1;  ///< The valid range of a number. If it starts at 0, a plan may omit the number.
  int64_t max = 0;

  bool has(Trait trait) const { return (traits & trait) != 0; }
  Json value(const PlacementOptions& options) const;
  bool is_given(const PlacementOptions& options) const { return value(options) != value({}); }
};

std::span<const Option> option_table();

/// Resets every option that has `trait` to its default.
PlacementOptions without(Option::Trait trait, PlacementOptions options);
/// Warns "FLAG has no effect on `what`" for each option that has `trait` and that the user set.
void warn_of_unused(Option::Trait trait, const PlacementOptions& options, std::string_view what,
                    const Reporter& reporter);

/// Normalizes the names of quantization schemes to the spelling that plans use.
PlacementOptions with_canonical_names(PlacementOptions options);
/// Copies options into `plan`, except those that the planner may choose, such as the context
/// length.
void record_options(const PlacementOptions& options, Plan& plan);
/// Returns the options that a plan records. The plan's device budgets become `max_memory`.
PlacementOptions options_of(const Plan& plan);

Json::Object options_json(const Plan& plan);
void read_options(const JsonField& root, Plan& plan);

}  // namespace shardfit
