#pragma once

#include <optional>
#include <set>
#include <string>
#include <vector>

#include "model/description.h"

namespace shardfit {

/// Turns a checkpoint's tensors into parameters. Tensor names are interpreted here, and in what a
/// stored weight is made of.
class ParameterBinder {
 public:
  /// It appends to `parameters`.
  ParameterBinder(const Checkpoint& checkpoint, const QuantizationConfig& config,
                  std::vector<Parameter>& parameters);

  bool has(const std::string& name) const { return is_stored(checkpoint_, stored_name(name)); }
  /// Only a weight with a `module_class`, "Linear" or "Embedding", may be quantized.
  ParameterId bind(const std::string& name, std::vector<Dimension> dimensions,
                   std::string_view module_class = {});
  /// Notes on the weight of a linear module how the config rounds its input.
  void bind_input(const std::string& module, ParameterId weight);
  /// `which` is "k" or "v".
  std::optional<RoundingRule> bind_cache(const std::string& attention, const std::string& which);
  /// AutoGPTQ gave each layer a bias, whatever the model had.
  bool has_added_bias(const std::string& module) const;

  /// Whether the head `name` is stored as a copy of `table`. Its tensors then count as understood.
  bool skip_copy(const std::string& name, const Parameter& table);
  /// A tensor left over would have changed the arithmetic.
  void check_all_used(const std::string& family) const;

 private:
  std::string stored_name(const std::string& name) const;
  const TensorInfo& require(const std::string& name) const;
  StoredWeight find_weight(const std::string& name, const std::vector<Dimension>& dimensions,
                           std::string_view module_class) const;
  RoundingRule bind_rule(const ActivationFormat& format, const std::string& stem);
  ParameterId add(const std::string& name, std::vector<Dimension> dimensions, StoredWeight weight);

  const Checkpoint& checkpoint_;
  QuantizationConfig config_;
  std::vector<Parameter>& parameters_;
  std::set<const TensorInfo*> used_;
};

}  // namespace shardfit
