// Holds the weights of the block being calibrated, in their original and compressed forms.
#pragma once

#include <functional>
#include <map>
#include <span>
#include <vector>

#include "compress/output/compressed_writer.h"
#include "model/graph/graph.h"
#include "model/passes/subgraph.h"

namespace shardfit {

/// A matrix as the checkpoint stores it: a tensor, or one expert's slice of a stacked tensor. A
/// fused matrix holds several of the graph's parameters.
struct WeightEntry {
  const LayerRecipe& recipe() const { return conversion->layer_recipe; }
  /// Whether the quantization groups run along the output channels. This is true for GPT-2's
  /// Conv1D, whose weight is quantized in its stored [inputs, outputs] layout.
  bool has_transposed_groups() const { return conversion->role == TensorRole::conv1d; }
  Matrix oriented(bool input_major) const {
    return input_major ? Matrix{encoding, inputs, outputs} : Matrix{encoding, outputs, inputs};
  }
  /// Returns the unquantized matrix, in the orientation in which it is quantized.
  Matrix plain() const { return oriented(has_transposed_groups()); }
  Matrix as_stored() const { return oriented(is_transposed); }
  Matrix quantized() const { return conversion->scheme->matrix_for(plain()); }
  bool is_packed() const { return conversion->scheme && !result.empty(); }

  /// Casts `weight` [outputs, inputs] to `encoding`, and transposes it if `input_major`.
  std::vector<std::byte> to_stored_dtype(std::span<const float> weight, bool input_major) const;

  const TensorConversion* conversion = nullptr;
  std::string name;  ///< The name shown in the report.
  StoredRange stored;
  Encoding encoding = Encoding::f32;
  int64_t outputs = 0;
  int64_t inputs = 0;
  bool is_transposed = false;

  /// The changed weight, or empty if unchanged. It has the layout of `quantized()` if the weight
  /// has a scheme, and otherwise the checkpoint's layout.
  std::vector<std::byte> result;
  QuantError distortion;
  float input_absmax = 0;
};

/// The weights of the current block. Unchanged weights are read from the checkpoint on demand.
class BlockWeights {
 public:
  BlockWeights(const Graph& model, const WeightSelection& selection, std::span<const File> shards);

  const TensorConversion& conversion_of(ParameterId id, int64_t expert = 0) const;
  WeightEntry& entry_of(ParameterId id, int64_t expert = 0);
  /// Returns the entries of the parameters, without duplicates.
  std::vector<WeightEntry*> entries_of(std::span<const ParameterId> ids, int64_t expert = 0);

  // These three return float32 values in [outputs, inputs] order.
  std::vector<float> original(const WeightEntry& entry) const;
  std::vector<float> original_row(ParameterId id, int64_t row) const;
  /// Returns the parameter's current values, including any compression.
  std::vector<float> current(ParameterId id, int64_t expert);
  /// After `override_reader`, `current` returns the values from this function.
  using Reader = std::function<std::vector<float>(ParameterId id, int64_t expert)>;
  void override_reader(Reader reader) { reader_ = std::move(reader); }

  /// Computes the entry's error against the original, after dividing out `channel_scales`.
  void measure_distortion(WeightEntry& entry, std::span<const float> channel_scales) const;

  /// Makes a subgraph load the changed weights from this object instead of the checkpoint. With
  /// `is_dry_run`, every weight that has a scheme is treated as already quantized, as it will be in
  /// the real run.
  void override_parameters(ExtractedGraph& part, bool is_dry_run = false);
  /// Returns the bytes of all changed weights.
  uint64_t result_bytes() const;
  std::span<const File> shards() const { return shards_; }

  /// Writes the changed weights if `writer` is not null, then drops all entries.
  void flush(CompressedWriter* writer, CompressedWriter::Completed& done);

 private:
  std::vector<std::byte> bytes_of(ParameterId id, int64_t expert, const Matrix& matrix);

  const Graph& model_;
  const WeightSelection& selection_;
  std::span<const File> shards_;
  std::map<std::string_view, const TensorConversion*> conversions_;  // Keyed by source tensor name.
  std::map<std::pair<int, uint64_t>, WeightEntry> entries_;
  Reader reader_;
};

}  // namespace shardfit
