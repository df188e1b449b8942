#include "train/merge.h"

#include <bit>
#include <map>
#include <random>

#include "base/error.h"
#include "base/strings.h"
#include "checkpoint/writer/output_folder.h"
#include "train/dense_writer.h"
#include "train/retention.h"
#include "train/stored_floats.h"

namespace shardfit::train {
namespace {

/// The update `scale * B * A` that an adapter adds to one weight.
class LowRankChange {
 public:
  /// `lora_b` must outlive this.
  LowRankChange(const StoredWeight& down, const StoredWeight& up, float scale,
                std::span<const File> shards)
      : columns_(down.matrix.columns), up_(up, shards) {
    std::ranges::copy(StoredFloats(down, shards).read({0, down.matrix.rows}),
                      std::back_inserter(down_));
    for (float& value : down_) value *= scale;
  }

  void add_to(int64_t first_row, std::span<float> values) {
    const int64_t rank = std::ssize(down_) / columns_;
    const std::span<const float> ups =
        up_.read({first_row, first_row + std::ssize(values) / columns_});
    for (int64_t i = 0; i < std::ssize(ups); ++i) {
      float* row = &values[i / rank * columns_];
      const float* change = &down_[i % rank * columns_];
      const float factor = ups[i];
      for (int64_t column = 0; column < columns_; ++column) row[column] += factor * change[column];
    }
  }

 private:
  int64_t columns_;
  std::vector<float> down_;
  StoredFloats up_;
};

/// Reads a model's weights with the LoRA updates added.
class MergedWeights {
 public:
  explicit MergedWeights(const Adapted& adapted) : adapted_(adapted) {
    for (const LoraPair& pair : adapted.pairs) pairs_[pair.weight] = &pair;
  }

  bool is_adapted(ParameterId id) const { return pairs_.contains(id); }

  /// The result is valid until the next call.
  std::span<float> read(ParameterId id, int64_t expert, Range rows) {
    const std::vector<Parameter>& parameters = adapted_.model.parameters;
    if (std::exchange(open_, {id, expert}) != std::pair(id, expert)) {
      stored_.emplace(parameters[id], expert, adapted_.shards);
      change_.reset();
      if (is_adapted(id)) {
        const LoraPair& pair = *pairs_.at(id);
        change_.emplace(parameters[pair.lora_a].source(), parameters[pair.lora_b].source(),
                        pair.scale, adapted_.shards);
      }
    }
    const std::span<float> values = stored_.value().read(rows);
    if (change_) change_->add_to(rows.begin, values);
    return values;
  }

 private:
  const Adapted& adapted_;
  std::map<ParameterId, const LoraPair*> pairs_;
  std::pair<ParameterId, int64_t> open_{-1, 0};
  std::optional<StoredFloats> stored_;
  std::optional<LowRankChange> change_;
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
const TensorInfo* find_idle_weight(const Checkpoint& checkpoint, std::string_view module) {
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

void merge_idle_modules(DenseWriter& writer, const ModelSource& files, const Adapted& adapted,
                        const AdapterFiles& adapter, bool force) {
  constexpr std::string_view kDown = ".lora_A.weight";
  constexpr std::string_view kUp = ".lora_B.weight";
  for (const auto& [name, tensor] : unused_adapter_tensors(adapted.model, adapter)) {
    if (name.ends_with(kUp)) continue;
    const std::string module = name.substr(0, name.rfind(kDown));
    const TensorInfo* weight = find_idle_weight(files.checkpoint(), module);
    const auto up = adapter.tensors.find(module + std::string(kUp));
    const auto is_matrix = [](const TensorInfo& some) {
      return some.shape.size() == 2 && some.bytes > 0 && encoding_of_dtype(some.dtype);
    };
    if (weight == nullptr || up == adapter.tensors.end() || !is_matrix(*weight) ||
        !is_matrix(tensor) || !is_matrix(up->second) || tensor.shape[0] != up->second.shape[1] ||
        weight->shape != std::vector{up->second.shape[0], tensor.shape[1]}) {
      if (force) continue;
      fail(
          "the adapter's {} is for no plain linear layer, so it cannot be merged; merge with PEFT, "
          "or pass --force to leave it out",
          quote(name));
    }
    writer.change_copied(weight->name,
                         [down = unquantized_weight(tensor), ups = unquantized_weight(up->second),
                          scale = adapter.config.scale(module),
                          shards = adapted.shards](int64_t first_row, std::span<float> rows) {
                           LowRankChange(down, ups, scale, shards).add_to(first_row, rows);
                         });
  }
}

}  // namespace

void merge(const ModelSource& files, const Adapted& adapted, const AdapterFiles& adapter,
           const MergeOptions& options, const fs::path& folder, const Reporter& reporter) {
  const Graph& model = adapted.model;
  std::vector<ParameterId> changed;
  for (const LoraPair& pair : adapted.pairs) {
    changed.push_back(pair.weight);
    if (options.fill_zeros || !is_pruned(model.parameters[pair.weight], adapted.shards)) continue;
    fail(
        "{} is pruned, and merging would fill its zeros; pass --fill-zeros to allow that, or run "
        "the model with --adapter",
        model.parameters[pair.weight].name);
  }

  DenseWriter writer(files, model, options.max_shard_size);
  merge_idle_modules(writer, files, adapted, adapter, options.force);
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
  require_disk_space(folder, writer.bytes());
  writer.prepare(folder, adapted.shards);

  Progress progress{"Merging", 0, writer.bytes()};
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

void check_survives_rounding(const Adapted& adapted, const Adapted& quantized,
                             const std::string& scheme) {
  constexpr double kLeastShare = 0.85;
  constexpr double kDeviations = 3;
  // An adapter has learned to compensate for the errors of a quantized base model. New errors undo
  // that, unless they are small relative to the update or no larger than 8-bit errors.
  constexpr double kMostErrorOverChange = 0.4;
  constexpr double kMostErrorOverWeights = 0.04;
  MergedWeights merged(adapted);
  Retention retention;
  bool has_quantized_base = false;
  bool is_float8 = false;
  for (size_t index = 0; index < adapted.pairs.size(); ++index) {
    const ParameterId id = adapted.pairs[index].weight;
    const Parameter& parameter = adapted.model.parameters[id];
    has_quantized_base |=
        is_quantized(parameter.matrix.encoding) || parameter.source().quantized_source;
    StoredFloats before(parameter, 0, adapted.shards);
    const Parameter& rounded = quantized.model.parameters[quantized.pairs.at(index).weight];
    is_float8 |= rounded.matrix.encoding == Encoding::e4m3;
    StoredFloats saved(rounded, 0, quantized.shards);
    for_each_sample(parameter.matrix, [&](Range rows, double weight) {
      retention.add(before.read(rows), merged.read(id, 0, rows), saved.read(rows), weight);
    });
  }
  const double share = retention.kept_share();
  std::string harm;
  if (share + kDeviations * retention.kept_share_deviation() < kLeastShare) {
    harm = fmt::format("keep only {:.0f}% of what the adapter learned", 100 * std::max(share, 0.0));
  } else if (has_quantized_base && retention.error_over_change() > kMostErrorOverChange &&
             retention.error_over_weights() > kMostErrorOverWeights) {
    harm = "add errors that the adapter was not trained to make up for";
  } else {
    return;
  }
  fail(
      "rounding the merged weights to {} would {}; run the model with --adapter, merge without "
      "--scheme{}, or pass --force",
      printable(scheme), harm, is_float8 ? "" : " or with FP8_DYNAMIC");
}

}  // namespace shardfit::train
