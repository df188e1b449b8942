#include "train/output/merge.h"

#include <bit>
#include <map>
#include <random>

#include "base/error.h"
#include "base/strings.h"
#include "train/float_weight_reader.h"
#include "train/output/dense_writer.h"
#include "train/output/retention.h"

namespace shardfit::train {
namespace {

/// The update `scale * B * A` that an adapter adds to one weight.
class LoraDelta {
 public:
  /// `lora_b` must outlive this.
  LoraDelta(const StoredWeight& lora_a, const StoredWeight& lora_b, float scale,
            std::span<const File> shards)
      : columns_(lora_a.matrix.columns),
        lora_a_(read_floats(lora_a, shards, {0, lora_a.matrix.rows})),
        lora_b_(lora_b, shards) {
    for (float& value : lora_a_) value *= scale;
  }

  void add_to(int64_t first_row, std::span<float> values) {
    const int64_t rank = std::ssize(lora_a_) / columns_;
    const std::span<const float> lora_b_rows =
        lora_b_.read({first_row, first_row + std::ssize(values) / columns_});
    for (int64_t i = 0; i < std::ssize(lora_b_rows); ++i) {
      float* row = &values[i / rank * columns_];
      const float* change = &lora_a_[i % rank * columns_];
      const float factor = lora_b_rows[i];
      for (int64_t column = 0; column < columns_; ++column) row[column] += factor * change[column];
    }
  }

 private:
  int64_t columns_;
  std::vector<float> lora_a_;
  FloatWeightReader lora_b_;
};

/// Reads a model's weights with the LoRA updates added.
class MergedWeights {
 public:
  explicit MergedWeights(const AdaptedModel& adapted) : adapted_(adapted) {
    for (const LoraPair& pair : adapted.lora_pairs) lora_pairs_[pair.weight] = &pair;
  }

  bool is_adapted(ParameterId id) const { return lora_pairs_.contains(id); }

  /// The result is valid until the next call.
  std::span<float> read(ParameterId id, int64_t expert, Range rows) {
    const std::vector<Parameter>& parameters = adapted_.model.parameters;
    if (std::exchange(open_, {id, expert}) != std::pair(id, expert)) {
      stored_.emplace(parameters[id], expert, adapted_.shards);
      delta_.reset();
      if (is_adapted(id)) {
        const LoraPair& pair = *lora_pairs_.at(id);
        delta_.emplace(parameters[pair.lora_a].source(), parameters[pair.lora_b].source(),
                       pair.scale, adapted_.shards);
      }
    }
    const std::span<float> values = stored_.value().read(rows);
    if (delta_) delta_->add_to(rows.begin, values);
    return values;
  }

 private:
  const AdaptedModel& adapted_;
  std::map<ParameterId, const LoraPair*> lora_pairs_;
  std::pair<ParameterId, int64_t> open_{-1, 0};
  std::optional<FloatWeightReader> stored_;
  std::optional<LoraDelta> delta_;
};

/// Stochastic rounding keeps a small change on average, where rounding to nearest drops it.
void round_stochastically(std::span<float> values, Encoding encoding, std::minstd_rand& random) {
  if (encoding == Encoding::f32) return;
  const uint32_t dropped = encoding == Encoding::bf16 ? 0xffff : 0x1fff;
  for (float& value : values) {
    const auto noise = static_cast<uint32_t>(random()) & dropped;
    value = std::bit_cast<float>((std::bit_cast<uint32_t>(value) + noise) & ~dropped);
  }
}

/// Finds the weight of a module outside the text model. When it loads the model, transformers may
/// add "model." to the name and drop "vision_model.".
const TensorInfo* find_unused_weight(const Checkpoint& checkpoint, std::string_view module) {
  const auto plain = [](std::string name) {
    constexpr std::string_view kBody = "model.";
    constexpr std::string_view kInner = ".vision_model.";
    if (name.starts_with(kBody)) name.erase(0, kBody.size());
    if (const size_t at = name.find(kInner); at != std::string::npos)
      name.erase(at, kInner.size() - 1);
    return name;
  };
  const std::string wanted = plain(std::string(module) + ".weight");
  for (const auto& [name, tensor] : checkpoint.tensors()) {
    if (name.ends_with(".weight") && plain(name) == wanted) return &tensor;
  }
  return nullptr;
}

void merge_unused_modules(DenseWriter& writer, const ModelSource& files,
                          const AdaptedModel& adapted, const AdapterFiles& adapter, bool force) {
  constexpr std::string_view kLoraA = ".lora_A.weight";
  constexpr std::string_view kLoraB = ".lora_B.weight";
  for (const auto& [name, tensor] : unused_adapter_tensors(adapted.model, adapter)) {
    if (name.ends_with(kLoraB)) continue;
    const std::string module = name.substr(0, name.rfind(kLoraA));
    const TensorInfo* weight = find_unused_weight(files.checkpoint(), module);
    const auto lora_b = adapter.tensors.find(module + std::string(kLoraB));
    const auto is_matrix = [](const TensorInfo& some) {
      return some.shape.size() == 2 && some.bytes > 0 && encoding_of_dtype(some.dtype);
    };
    if (weight == nullptr || lora_b == adapter.tensors.end() || !is_matrix(*weight) ||
        !is_matrix(tensor) || !is_matrix(lora_b->second) ||
        tensor.shape[0] != lora_b->second.shape[1] ||
        weight->shape != std::vector{lora_b->second.shape[0], tensor.shape[1]}) {
      if (force) continue;
      fail(
          "the adapter's {} is for no plain linear layer, so it cannot be merged; merge with PEFT, "
          "or pass --force to leave it out",
          quote(name));
    }
    writer.transform_copied_tensor(
        weight->name,
        [lora_a = unquantized_weight(tensor), lora_b_rows = unquantized_weight(lora_b->second),
         scale = adapter.config.scale(module),
         shards = std::span(adapted.shards)](int64_t first_row, std::span<float> rows) {
          LoraDelta(lora_a, lora_b_rows, scale, shards).add_to(first_row, rows);
        });
  }
}

}  // namespace

void merge(const ModelSource& files, const AdaptedModel& adapted, const AdapterFiles& adapter,
           const MergeOptions& options, const fs::path& folder, const Reporter& reporter) {
  const Graph& model = adapted.model;
  std::vector<ParameterId> changed;
  for (const LoraPair& pair : adapted.lora_pairs) {
    changed.push_back(pair.weight);
    if (options.fill_zeros || !is_pruned(model.parameters[pair.weight], adapted.shards)) continue;
    fail(
        "{} is pruned, and merging would fill its zeros; pass --fill-zeros to allow that, or run "
        "the model with --adapter",
        model.parameters[pair.weight].name);
  }

  DenseWriter writer(files, model, options.max_shard_size);
  merge_unused_modules(writer, files, adapted, adapter, options.force);
  MergedWeights weights(adapted);
  // A copy in float32 would leave float32 embeddings and scales in the quantized model.
  const bool is_intermediate = !options.scheme.empty();
  if (is_intermediate) {
    writer.set_dtype(options.save_dtype);
  } else if (writer.choose_dtype(options.save_dtype, changed, adapted.shards,
                                 std::bind_front(&MergedWeights::read, &weights),
                                 reporter) != options.save_dtype) {
    reporter.warn(kSavedInFloat32);
  }
  writer.prepare(folder, adapted.shards);

  Progress progress{"Merging", 0, writer.file_bytes()};
  std::minstd_rand random;  // NOLINT(cert-msc32-c,cert-msc51-cpp): a rerun gives the same bytes.
  writer.write(folder, adapted.shards, [&](ParameterId id, int64_t expert, Range rows) {
    const Encoding encoding = writer.encoding_of(model.parameters[id].source(expert));
    const std::span<float> values = weights.read(id, expert, rows);
    if (is_intermediate && weights.is_adapted(id)) round_stochastically(values, encoding, random);
    reporter.progress(progress);
    progress.done += values.size() * bits_of(encoding) / 8;
    return values;
  });
  progress.done = progress.total;
  reporter.progress(progress);
}

void check_survives_rounding(const AdaptedModel& adapted, const AdaptedModel& quantized,
                             const std::string& scheme) {
  constexpr double kMinKeptShare = 0.85;
  constexpr double kDeviations = 3;
  // An adapter has learned to compensate for the errors of a quantized base model. New errors undo
  // that, unless they are small relative to the update or no larger than 8-bit errors.
  constexpr double kMaxErrorOverChange = 0.4;
  constexpr double kMaxErrorOverWeights = 0.04;
  MergedWeights merged(adapted);
  UpdateRetention retention;
  bool has_quantized_base = false;
  bool is_float8 = false;
  for (size_t index = 0; index < adapted.lora_pairs.size(); ++index) {
    const ParameterId id = adapted.lora_pairs[index].weight;
    const Parameter& parameter = adapted.model.parameters[id];
    has_quantized_base |=
        is_quantized(parameter.matrix.encoding) || parameter.source().quantized_source;
    FloatWeightReader before(parameter, 0, adapted.shards);
    const Parameter& rounded = quantized.model.parameters[quantized.lora_pairs.at(index).weight];
    is_float8 |= rounded.matrix.encoding == Encoding::e4m3;
    FloatWeightReader saved(rounded, 0, quantized.shards);
    for_each_row_sample(parameter.matrix, [&](Range rows, double weight) {
      retention.add(before.read(rows), merged.read(id, 0, rows), saved.read(rows), weight);
    });
  }
  const double share = retention.kept_share();
  std::string harm;
  if (share + kDeviations * retention.kept_share_deviation() < kMinKeptShare) {
    harm = fmt::format("keep only {:.0f}% of what the adapter learned", 100 * std::max(share, 0.0));
  } else if (has_quantized_base && retention.error_over_change() > kMaxErrorOverChange &&
             retention.error_over_weights() > kMaxErrorOverWeights) {
    harm = "add errors that the adapter was not trained to make up for";
  } else {
    return;
  }
  fail(
      "quantizing the merged weights to {} would {}; run the model with --adapter, merge without "
      "--scheme{}, or pass --force",
      printable(scheme), harm, is_float8 ? "" : " or with FP8_DYNAMIC");
}

}  // namespace shardfit::train
