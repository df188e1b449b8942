#pragma once

#include <functional>
#include <map>
#include <span>
#include <vector>

#include "compress/model_writer.h"
#include "model/description.h"

namespace shardfit {

/// A matrix as the checkpoint stores it: a tensor, or one expert's part of a stack. It may hold
/// several of the model's parameters, if they are fused.
struct Slab {
  const Treatment& treatment() const { return conversion->treatment; }
  /// Its groups run across outputs, as a Conv1D is quantized the way it is stored.
  bool is_across() const { return conversion->role == Role::conv1d; }
  /// As it is quantized.
  Matrix plain() const {
    return is_across() ? Matrix{encoding, inputs, outputs} : Matrix{encoding, outputs, inputs};
  }
  Matrix quantized() const { return conversion->scheme->matrix_for(plain()); }
  bool is_packed() const { return conversion->scheme && !result.empty(); }

  /// Floats with a row for each output, in the plain encoding with a row for each output or input.
  std::vector<std::byte> narrowed(std::span<const float> weight, bool by_inputs) const;

  const Conversion* conversion = nullptr;
  std::string name;  ///< For the report.
  StoredRange stored;
  Encoding encoding = Encoding::f32;
  int64_t outputs = 0;
  int64_t inputs = 0;
  bool is_transposed = false;

  /// Once it is changed: the planes of `quantized` if it has a scheme, and else as it was stored.
  std::vector<std::byte> result;
  Distortion distortion;
  float largest_input = 0;
};

/// The weights of the block in hand. Those that have not been changed stay in the checkpoint.
class BlockWeights {
 public:
  BlockWeights(const Description& model, const Selection& selection, std::span<const File> shards);

  const Conversion& conversion_of(ParameterId id, int64_t expert = 0) const;
  Slab& slab_of(ParameterId id, int64_t expert = 0);
  /// Those of some parameters, each once.
  std::vector<Slab*> slabs_of(std::span<const ParameterId> ids, int64_t expert = 0);

  // As floats, with a row for each output.
  std::vector<float> original(const Slab& slab) const;
  std::vector<float> original_row(ParameterId id, int64_t row) const;
  /// The parameter's own rows, as they now are.
  std::vector<float> current(ParameterId id, int64_t expert);
  /// From now on, `current` gives what this gives.
  using Reader = std::function<std::vector<float>(ParameterId id, int64_t expert)>;
  void read_from(Reader reader) { reader_ = std::move(reader); }

  /// Sets the slab's distortion, once its columns are shrunk again by `stretch`.
  void measure(Slab& slab, std::span<const float> stretch) const;

  /// How a device holds the parameter, as it now is, and then each expert's bytes.
  Matrix matrix_of(ParameterId id);
  std::vector<std::byte> bytes_of(ParameterId id, int64_t expert, const Matrix& matrix);

  /// Writes what has changed, if there is a writer, and forgets all.
  void flush(ModelWriter* writer, ModelWriter::Done& done);

 private:
  const Description& model_;
  const Selection& selection_;
  std::span<const File> shards_;
  std::map<std::string_view, const Conversion*> conversions_;  // By the source's name.
  std::map<std::pair<int, uint64_t>, Slab> slabs_;
  Reader reader_;
};

}  // namespace shardfit
