#include "train/output/dense_writer.h"

#include <algorithm>
#include <cmath>

#include "base/error.h"
#include "checkpoint/config_fields.h"
#include "checkpoint/writer/side_files.h"
#include "quant/downcast.h"
#include "train/float_weight_reader.h"
#include "train/output/retention.h"

namespace shardfit::train {
namespace {

bool is_dequantized(const StoredWeight& weight) {
  return is_quantized(weight.matrix.encoding) || weight.quantized_source;
}

/// Activation scales, LoRA matrices and biases added by a compressor are not written.
bool is_written(const Parameter& parameter) {
  return !parameter.dimensions.empty() && !parameter.is_lora() && !parameter.is_added_bias;
}

constexpr std::pair<const char*, Encoding> kSaveDtypes[] = {
    {"float32", Encoding::f32}, {"bfloat16", Encoding::bf16}, {"float16", Encoding::f16}};

const std::pair<const char*, Encoding>& dtype_entry(SaveDtype dtype) {
  return kSaveDtypes[static_cast<int>(dtype) - static_cast<int>(SaveDtype::float32)];
}

std::optional<Encoding> dtype_in(const JsonField& config) {
  const JsonField type = config[config["dtype"].given() ? "dtype" : "torch_dtype"];
  for (const auto& [name, encoding] : kSaveDtypes) {
    if (type.given() && type.json() == name) return encoding;
  }
  return std::nullopt;
}

/// Returns the config without its quantization settings, and with `dtype` set in it and in its
/// sub-configs.
Json dense_config(const Json& config, SaveDtype dtype) {
  Json::Object members = *config.get_if<Json::Object>();
  std::erase_if(members, [](const auto& member) {
    return member.first == "quantization_config" || member.first == "compression_config";
  });
  for (auto& [key, value] : members) {
    if (key.ends_with("_config") && value.get_if<Json::Object>() != nullptr)
      value = dense_config(value, dtype);
    if (dtype != SaveDtype::automatic && (key == "dtype" || key == "torch_dtype"))
      value = dtype_entry(dtype).first;
  }
  return members;
}

std::vector<float> rounded_to(Encoding encoding, std::span<const float> values) {
  const auto count = std::ssize(values);
  std::vector<float> rounded(count);
  decode_tile({encoding, 1, count}, downcast_all(encoding, values).data(), {0, 1}, {0, count},
              rounded.data());
  return rounded;
}

void check_fits(const TensorInfo& tensor, std::span<const float> values) {
  const float largest = tensor.dtype == "F16" ? 65504 : 3.3e38F;
  if (std::ranges::all_of(values, [&](float value) { return std::abs(value) <= largest; })) return;
  fail<CheckError>("tensor {} has a value that is not finite as {}, so it is not saved",
                   quote(tensor.name), tensor.dtype);
}

}  // namespace

DenseWriter::DenseWriter(const ModelSource& source, const Graph& model, uint64_t shard_bytes)
    : ModelWriter(shard_bytes),
      source_(source),
      model_(model),
      config_encoding_(dtype_in(source.config())),
      dequantized_encoding_(config_encoding_ == Encoding::f16 ? Encoding::f16 : Encoding::bf16) {
  for (const Parameter& parameter : model.parameters) {
    if (parameter.is_lora()) continue;
    for (const StoredWeight& weight : *parameter.sources) {
      for (const TensorInfo* tensor : weight.all_tensors()) handled_.insert(tensor->name);
      if (is_written(parameter)) declare(weight, parameter.count());
    }
  }
  declare_remaining_tensors();
}

void DenseWriter::declare(const StoredWeight& source, int64_t experts) {
  const TensorInfo& codes = source.tensors.at(Plane::codes);
  const TensorInfo& stored = *source_.checkpoint().find(codes.name);
  if (!is_dequantized(source)) {
    outputs_.emplace(stored.name, stored);
    return;
  }
  const Matrix whole = source.full_matrix();
  const auto stacked = static_cast<int64_t>(stored.bytes / codes.bytes);
  std::vector<int64_t> shape = {whole.rows, whole.columns};
  if (stacked > 1) shape = {experts, stacked * whole.rows / experts, whole.columns};
  TensorInfo& tensor =
      outputs_[source.name] = {source.name, unquantized_dtype(dequantized_encoding_), shape, 0,
                               2 * static_cast<uint64_t>(element_count(shape))};
  if (location_of(source).is_transposed) std::swap(tensor.shape.end()[-2], tensor.shape.back());
}

// The remaining tensors are encoders of other modalities and buffers, which are copied. A stored
// copy of a tied LM head is dropped, because it would be stale.
void DenseWriter::declare_remaining_tensors() {
  const Checkpoint& checkpoint = source_.checkpoint();
  if (!model_.unused_modules.empty()) {
    for (StoredWeight& weight : quantized_weights(checkpoint, model_.config.quantization)) {
      if (handled_.contains(weight.tensors.at(Plane::codes).name)) continue;
      for (const TensorInfo* tensor : weight.all_tensors()) handled_.insert(tensor->name);
      declare(quantized_leftovers_.emplace_back(std::move(weight)), 1);
    }
  }
  for (const auto& [name, tensor] : checkpoint.tensors()) {
    const bool is_lm_head = ("." + name).find(".lm_head.") != std::string::npos ||
                            source_.role_of(tensor) == TensorRole::lm_head;
    if (handled_.contains(name) || is_activation_scale(name) || is_lm_head) continue;
    outputs_.emplace(name, tensor);
    copied_.push_back(&tensor);
  }
}

DenseWriter::Location DenseWriter::location_of(const StoredWeight& source) const {
  const TensorInfo& codes = source.tensors.at(Plane::codes);
  const TensorInfo& stored = *source_.checkpoint().find(codes.name);
  const uint64_t skipped = codes.offset - stored.offset;
  if (!is_dequantized(source)) {
    return {&outputs_.at(stored.name),
            static_cast<int64_t>(skipped / source.matrix.element_bytes()), source.is_transposed()};
  }
  const Matrix whole = source.full_matrix();
  const ModelConfig& config = model_.config;
  const bool is_in_block = source.name.find(config.names.blocks + ".") != std::string::npos &&
                           source_.role_of(stored) != TensorRole::lm_head;
  return {
      &outputs_.at(source.name),
      static_cast<int64_t>(skipped / codes.bytes) * whole.rows * whole.columns,
      (config.conv1d && is_in_block) || (config.interleaved_experts && stored.bytes > codes.bytes)};
}

Encoding DenseWriter::encoding_of(const StoredWeight& source) const {
  return encoding_of_dtype(location_of(source).tensor->dtype).value();
}

void DenseWriter::set_dtype(SaveDtype dtype) {
  dtype_ = dtype;
  if (dtype == SaveDtype::automatic) return;
  const Encoding wanted = dtype_entry(dtype).second;
  // A 16-bit model may keep a few tensors in float32 on purpose, such as a router's bias.
  const TensorInfo* embedding = source_.embedding();
  const bool keeps_f32 = embedding != nullptr && embedding->dtype != "F32";
  for (auto& [name, tensor] : outputs_) {
    const std::optional<Encoding> stored = encoding_of_dtype(tensor.dtype);
    if (!stored || (keeps_f32 && stored == Encoding::f32)) continue;
    tensor.dtype = unquantized_dtype(wanted);
    tensor.bytes = element_count(tensor.shape) * bits_of(wanted) / 8;
  }
}

SaveDtype DenseWriter::choose_dtype(SaveDtype asked, std::span<const ParameterId> changed,
                                    std::span<const File> shards, const Values& values,
                                    const Reporter& reporter) {
  // At this limit, the rounding error has 1% of the update's squared norm.
  constexpr double kMaxError = 0.1;
  set_dtype(asked);
  UpdateRetention retention;
  try {
    for (const ParameterId id : changed) {
      const Parameter& parameter = model_.parameters[id];
      for (int64_t expert = 0; is_written(parameter) && expert < parameter.count(); ++expert) {
        Encoding encoding = encoding_of(parameter.source(expert));
        if (encoding == Encoding::f32 && dtype_ == SaveDtype::automatic)
          encoding = config_encoding_.value_or(encoding);
        FloatWeightReader before(parameter, expert, shards);
        for_each_row_sample(parameter.source(expert).matrix, [&](Range rows, double weight) {
          const std::span<const float> after = values(id, expert, rows);
          retention.add(before.read(rows), after, rounded_to(encoding, after), weight);
        });
      }
    }
  } catch (const IoError&) {
    // The source files changed after training read them. The result must still be saved.
    if (asked == SaveDtype::automatic) set_dtype(SaveDtype::float32);
    return dtype_;
  }
  // An update as large as a 4-bit quantization step survives any requantization.
  constexpr double kLargeChange = 0.3;
  for (const ParameterId id : changed) {
    const Parameter& parameter = model_.parameters[id];
    const StoredWeight& source = parameter.source();
    const Encoding encoding = parameter.scheme          ? parameter.matrix.encoding
                              : source.quantized_source ? source.quantized_source->matrix.encoding
                                                        : source.matrix.encoding;
    if (!trained_from_ && is_quantized(encoding) && retention.change_over_weights() < kLargeChange)
      trained_from_ = encoding;
  }
  if (retention.error_over_change() <= kMaxError) return asked;
  if (asked != SaveDtype::automatic) {
    reporter.warn(fmt::format(
        "--save-dtype {} adds an error {:.0f}% as large as all that was learned; float32 does not",
        dtype_entry(asked).first, 100 * retention.error_over_change()));
    return asked;
  }
  set_dtype(SaveDtype::float32);
  return SaveDtype::float32;
}

TensorGroups DenseWriter::outputs() const {
  TensorGroups all;
  all.reserve(outputs_.size());
  for (const auto& [name, tensor] : outputs_) all.push_back({tensor});
  std::ranges::stable_sort(all, in_layer_order, [](const auto& group) -> std::string_view {
    return group.front().name;
  });
  return all;
}

void DenseWriter::write_rows(const StoredWeight& source, Range rows,
                             std::span<const float> values) const {
  const Location location = location_of(source);
  const Matrix whole = source.full_matrix();
  const Encoding encoding = encoding_of(source);
  const auto put = [&](int64_t element, std::span<const float> run) {
    files().write(location.tensor->name, (location.first + element) * bits_of(encoding) / 8,
                  downcast_all(encoding, run));
  };
  check_fits(*location.tensor, values);
  const int64_t first_row = source.rows_before + rows.begin;
  if (!location.is_transposed) return put(first_row * whole.columns, values);
  std::vector<float> run(rows.size());
  for (int64_t column = 0; column < whole.columns; ++column) {
    for (int64_t row = 0; row < rows.size(); ++row) run[row] = values[row * whole.columns + column];
    put(column * whole.rows + first_row, run);
  }
}

void DenseWriter::transform_copied_tensor(const std::string& tensor, Transform transform) {
  transforms_[tensor] = std::move(transform);
}

TensorProvider DenseWriter::provide_copy(const TensorInfo& tensor,
                                         std::span<const File> shards) const {
  const TensorInfo& output = outputs_.at(tensor.name);
  const auto found = transforms_.find(tensor.name);
  const Transform* transform = found == transforms_.end() ? nullptr : &found->second;
  if (output.dtype == tensor.dtype && transform == nullptr)
    return copied_tensor(tensor, shards, false);
  const Encoding from = encoding_of_dtype(tensor.dtype).value();
  const Encoding to = encoding_of_dtype(output.dtype).value();
  const int64_t columns = transform != nullptr ? tensor.shape.back() : 1;
  return {
      {element_count(tensor.shape) / columns, columns * sizeof(float)},
      0,
      [=, &tensor, &output](const ShardWriter& writer, Range rows, std::byte* /*scratch*/) {
        const Range run = rows.scaled(columns);
        std::vector<std::byte> stored(run.size() * bits_of(from) / 8);
        shards[tensor.shard].read_at(tensor.offset + run.begin * bits_of(from) / 8, stored);
        std::vector<float> values(run.size());
        decode_tile({from, 1, run.size()}, stored.data(), {0, 1}, {0, run.size()}, values.data());
        if (transform != nullptr) (*transform)(rows.begin, values);
        if (to == Encoding::f16) check_fits(output, values);
        writer.write(tensor.name, run.begin * bits_of(to) / 8, downcast_all(to, values));
      }};
}

void DenseWriter::prepare(const fs::path& folder, std::span<const File> shards) const {
  for (const Parameter& parameter : model_.parameters) {
    for (int64_t expert = 0; parameter.is_added_bias && expert < parameter.count(); ++expert) {
      const StoredWeight& bias = parameter.source(expert);
      if (std::ranges::count(read_floats(bias, shards, {0, 1}), 0) == bias.matrix.columns) continue;
      fail("tensor {} is not zero, but an unquantized {} has no such bias", quote(bias.name),
           model_.config.family);
    }
  }
  copy_side_files(source_, folder);
}

void DenseWriter::write(const fs::path& folder, std::span<const File> shards,
                        const Values& values) {
  std::vector<TensorProvider> providers;
  const auto provide = [&](const StoredWeight& weight, const auto& write_block) {
    providers.push_back({{weight.matrix.rows, weight.matrix.columns * sizeof(float)},
                         0,
                         [=](const ShardWriter& /*files*/, Range rows, std::byte* /*scratch*/) {
                           write_block(rows);
                         }});
  };
  for (ParameterId id = 0; id < std::ssize(model_.parameters); ++id) {
    const Parameter& parameter = model_.parameters[id];
    for (int64_t expert = 0; is_written(parameter) && expert < parameter.count(); ++expert) {
      const StoredWeight& weight = parameter.source(expert);
      provide(weight,
              [&, id, expert](Range rows) { write_rows(weight, rows, values(id, expert, rows)); });
    }
  }
  for (const StoredWeight& weight : quantized_leftovers_) {
    provide(weight, [&](Range rows) {
      write_rows(weight, rows, FloatWeightReader(weight, shards).read(rows));
    });
  }
  for (const TensorInfo* tensor : copied_) providers.push_back(provide_copy(*tensor, shards));
  open(folder);
  run_providers(providers.size(), [&](size_t index) { return providers[index]; }, 1, "", {});
  int64_t parameters = 0;
  for (const auto& [name, tensor] : outputs_) parameters += element_count(tensor.shape);
  Json config = dense_config(source_.config().json(), dtype_);
  if (trained_from_) config.set(kTrainedFromKey, code_type(*trained_from_));
  close(parameters, config);
}

}  // namespace shardfit::train
