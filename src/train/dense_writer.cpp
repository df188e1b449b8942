#include "train/dense_writer.h"

#include <algorithm>
#include <cmath>

#include "base/error.h"
#include "base/strings.h"
#include "checkpoint/safetensors_writer.h"
#include "checkpoint/side_files.h"
#include "encoding/narrow.h"
#include "train/stored_floats.h"

namespace shardfit::train {
namespace {

bool is_expanded(const StoredWeight& weight) {
  return is_quantized(weight.matrix.encoding) || weight.coded;
}

/// A scale of activations means nothing to a dense model.
bool is_written(const Parameter& parameter) {
  return !parameter.dimensions.empty() && !parameter.is_of_adapter() && !parameter.is_spare;
}

Encoding sixteen_bits_for(const JsonField& config) {
  const JsonField type = config[config["dtype"].given() ? "dtype" : "torch_dtype"];
  return type.given() && type.json() == "float16" ? Encoding::f16 : Encoding::bf16;
}

Json without_quantization(const Json& config) {
  Json::Object members = *config.get_if<Json::Object>();
  std::erase_if(members, [](const auto& member) {
    return member.first == "quantization_config" || member.first == "compression_config";
  });
  for (auto& [key, value] : members) {
    if (key == "text_config" && value.get_if<Json::Object>() != nullptr)
      value = without_quantization(value);
  }
  return members;
}

void check_fits(const TensorInfo& tensor, std::span<const float> values) {
  const float largest = tensor.dtype == "F16" ? 65504 : 3.3e38F;
  if (std::ranges::all_of(values, [&](float value) { return std::abs(value) <= largest; })) return;
  fail<CheckError>("tensor {} has a value that is not finite as {}, so it is not saved",
                   quote(tensor.name), tensor.dtype);
}

void copy_tensor(const TensorInfo& tensor, const File& file, const CheckpointWriter& writer) {
  std::vector<std::byte> piece;
  for (uint64_t done = 0; done < tensor.bytes; done += piece.size()) {
    piece.resize(std::min<uint64_t>(kPieceFloats * sizeof(float), tensor.bytes - done));
    file.read_at(tensor.offset + done, piece);
    writer.write(tensor.name, done, piece);
  }
}

}  // namespace

DenseWriter::DenseWriter(const AnyModel& files, const Description& model, uint64_t shard_bytes)
    : files_(files),
      model_(model),
      shard_bytes_(shard_bytes),
      expanded_(sixteen_bits_for(files.config())) {
  for (const Parameter& parameter : model.parameters) {
    if (parameter.is_of_adapter()) continue;
    for (const StoredWeight& source : *parameter.sources) {
      for (const TensorInfo* tensor : source.all_tensors()) accounted_.insert(tensor->name);
      if (is_written(parameter)) declare(source, parameter.count());
    }
  }
  declare_the_rest();
}

void DenseWriter::declare(const StoredWeight& source, int64_t experts) {
  const TensorInfo& codes = source.tensors.at(Plane::codes);
  const TensorInfo& stored = *files_.checkpoint().find(codes.name);
  if (!is_expanded(source)) {
    outputs_.emplace(stored.name, stored);
    return;
  }
  const Matrix whole = source.whole();
  const auto stacked = static_cast<int64_t>(stored.bytes / codes.bytes);
  std::vector<int64_t> shape = {whole.rows, whole.columns};
  if (stacked > 1) shape = {experts, stacked * whole.rows / experts, whole.columns};
  TensorInfo& tensor = outputs_[source.name] = {source.name, plain_dtype(expanded_), shape, 0,
                                                2 * static_cast<uint64_t>(element_count(shape))};
  if (place_of(source).is_transposed) std::swap(tensor.shape.end()[-2], tensor.shape.back());
}

// What is left is a tower, a buffer or a stored copy of the tied head, which would be out of date.
void DenseWriter::declare_the_rest() {
  const Checkpoint& checkpoint = files_.checkpoint();
  if (!model_.idle_modules.empty()) {
    for (StoredWeight& weight : quantized_weights(checkpoint, model_.spec.quantization)) {
      if (accounted_.contains(weight.tensors.at(Plane::codes).name)) continue;
      for (const TensorInfo* tensor : weight.all_tensors()) accounted_.insert(tensor->name);
      declare(quantized_leftovers_.emplace_back(std::move(weight)), 1);
    }
  }
  for (const auto& [name, tensor] : checkpoint.tensors()) {
    const bool is_of_head = ("." + name).find(".lm_head.") != std::string::npos;
    if (accounted_.contains(name) || is_activation_scale(name) || is_of_head) continue;
    outputs_.emplace(name, tensor);
    copied_.push_back(&tensor);
  }
}

DenseWriter::Place DenseWriter::place_of(const StoredWeight& source) const {
  const TensorInfo& codes = source.tensors.at(Plane::codes);
  const TensorInfo& stored = *files_.checkpoint().find(codes.name);
  const uint64_t skipped = codes.offset - stored.offset;
  if (!is_expanded(source)) {
    return {&outputs_.at(stored.name),
            static_cast<int64_t>(skipped / source.matrix.element_bytes()), source.is_transposed()};
  }
  const Matrix whole = source.whole();
  const Spec& spec = model_.spec;
  const bool is_in_block = source.name.find(spec.names.blocks + ".") != std::string::npos &&
                           files_.role_of(stored) != Role::head;
  return {&outputs_.at(source.name),
          static_cast<int64_t>(skipped / codes.bytes) * whole.rows * whole.columns,
          (spec.conv1d && is_in_block) || (spec.interleaved_experts && stored.bytes > codes.bytes)};
}

std::vector<std::vector<TensorInfo>> DenseWriter::groups() const {
  std::vector<std::vector<TensorInfo>> all;
  all.reserve(outputs_.size());
  for (const auto& [name, tensor] : outputs_) all.push_back({tensor});
  std::ranges::stable_sort(all, in_layer_order, [](const auto& group) -> std::string_view {
    return group.front().name;
  });
  return all;
}

uint64_t DenseWriter::bytes() const {
  return CheckpointWriter::file_bytes(groups(), shard_bytes_);
}

void DenseWriter::write_weight(const CheckpointWriter& writer, const StoredWeight& source,
                               const std::function<std::span<const float>(Range)>& rows_of) const {
  const Place place = place_of(source);
  const Matrix whole = source.whole();
  const Encoding encoding = encoding_of_dtype(place.tensor->dtype).value();
  const auto put = [&](int64_t element, std::span<const float> run) {
    writer.write(place.tensor->name, (place.first + element) * bits_of(encoding) / 8,
                 narrowed(encoding, run));
  };
  for_each_piece(source.matrix, {0, source.matrix.rows}, [&](Range rows) {
    const std::span<const float> values = rows_of(rows);
    check_fits(*place.tensor, values);
    const int64_t first_row = source.rows_before + rows.begin;
    if (!place.is_transposed) return put(first_row * whole.columns, values);
    std::vector<float> run(rows.size());
    for (int64_t column = 0; column < whole.columns; ++column) {
      for (int64_t row = 0; row < rows.size(); ++row)
        run[row] = values[row * whole.columns + column];
      put(column * whole.rows + first_row, run);
    }
  });
}

void DenseWriter::prepare(const OutputFolder& folder, std::span<const File> shards) const {
  for (const Parameter& parameter : model_.parameters) {
    for (int64_t expert = 0; parameter.is_spare && expert < parameter.count(); ++expert) {
      const StoredWeight& bias = parameter.source(expert);
      if (std::ranges::count(StoredFloats(bias, shards).read({0, 1}), 0) == bias.matrix.columns)
        continue;
      fail("tensor {} is not zero, but a dense {} has no such bias", quote(bias.name),
           model_.spec.family);
    }
  }
  write_file(folder.path() / "config.json",
             without_quantization(files_.config().json()).dump(2) + "\n");
  copy_side_files(files_, folder);
}

void DenseWriter::write(const OutputFolder& folder, std::span<const File> shards,
                        const Values& values) const {
  CheckpointWriter writer(folder.path(), groups(), shard_bytes_);
  for (ParameterId id = 0; id < std::ssize(model_.parameters); ++id) {
    const Parameter& parameter = model_.parameters[id];
    for (int64_t expert = 0; is_written(parameter) && expert < parameter.count(); ++expert) {
      write_weight(writer, parameter.source(expert),
                   [&](Range rows) { return values(id, expert, rows); });
    }
  }
  for (const StoredWeight& weight : quantized_leftovers_) {
    StoredFloats stored(weight, shards);
    write_weight(writer, weight, [&](Range rows) { return stored.read(rows); });
  }
  for (const TensorInfo* tensor : copied_) copy_tensor(*tensor, shards[tensor->shard], writer);
  int64_t parameters = 0;
  for (const auto& [name, tensor] : outputs_) parameters += element_count(tensor.shape);
  writer.finish(parameters);
}

}  // namespace shardfit::train
