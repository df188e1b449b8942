#include "train/output/checkpoints.h"

#include <algorithm>

#include "base/error.h"
#include "base/strings.h"
#include "checkpoint/safetensors/stream_writer.h"
#include "checkpoint/writer/file_names.h"
#include "health/replay.h"
#include "hub/checksum.h"
#include "model/passes/lora.h"
#include "train/float_weight_reader.h"
#include "train/schedule.h"

namespace shardfit::train {
namespace {

constexpr std::string_view kCheckpoint = "checkpoint-";
constexpr const char* kStateIndex = "training_state.json";
constexpr const char* kStateArrays = "training_state.safetensors";
/// Key for the number of rows that the digest covers, or null for all.
constexpr const char* kRowsRead = "rows_read";
constexpr std::pair<OptimizerState::Array, const char*> kSavedArrays[] = {
    {OptimizerState::Array::weights, "weights"},
    {OptimizerState::Array::exp_avg, "means"},
    {OptimizerState::Array::exp_avg_sq, "squares"}};

// The slices of a fused layer's LoRA matrix share a name, so the key includes their first row.
std::string state_name(const Parameter& parameter, const char* array) {
  return fmt::format("{}/{}/{}", parameter.name, parameter.source().rows_before, array);
}

void for_each_element_chunk(const Parameter& parameter,
                            const std::function<void(int64_t, std::span<float>)>& visit) {
  std::vector<float> values;
  for (int64_t first = 0; first < parameter.elements(); first += kRowBlockFloats) {
    values.resize(std::min(kRowBlockFloats, parameter.elements() - first));
    visit(first, values);
  }
}

void append(SafetensorsWriter& writer, const Graph& model, OptimizerState& optimizer,
            ParameterId id, OptimizerState::Array array) {
  for_each_element_chunk(model.parameters[id], [&](int64_t first, std::span<float> values) {
    optimizer.read(array, id, first, values);
    if (!is_finite(values))
      fail<CheckError>("{} is no longer finite, so it is not saved", model.parameters[id].name);
    writer.write(std::as_bytes(values));
  });
}

ResumeState::Field rows_field(const TrainDataset& dataset, int64_t rows) {
  return {"rows", "other rows or another --max-seq-length", dataset.digest(rows)};
}

std::string arrays_digest(const fs::path& folder) {
  const File file = File::open_to_read(folder / kStateArrays);
  return hub::sha256_of(file, 0, file.size());
}

}  // namespace

std::string checkpoint_name(int64_t step) {
  return fmt::format("{}{}", kCheckpoint, step);
}

fs::path checkpoint_path(const fs::path& output, int64_t step) {
  return output / checkpoint_name(step);
}

std::optional<int64_t> checkpoint_step(const std::string& name) {
  return name.starts_with(kCheckpoint) ? parse_integer(name.substr(kCheckpoint.size()))
                                       : std::nullopt;
}

bool has_foreign_files(const fs::path& folder) {
  if (!fs::exists(folder)) return false;
  if (!fs::exists(folder / kStateIndex)) return !fs::is_directory(folder) || !fs::is_empty(folder);
  return std::ranges::any_of(fs::recursive_directory_iterator(folder), [&](const auto& entry) {
    const std::string name = entry.path().lexically_relative(folder);
    return !is_result_file(name) && name != kStateIndex && name != kStateArrays;
  });
}

std::vector<int64_t> checkpoint_steps(const fs::path& output) {
  std::vector<int64_t> steps;
  std::error_code absent;
  for (const auto& entry : fs::directory_iterator(output, absent)) {
    const std::optional<int64_t> step = checkpoint_step(entry.path().filename());
    if (step > 0 && fs::exists(checkpoint_path(output, *step) / kStateIndex, absent))
      steps.push_back(*step);
  }
  std::ranges::sort(steps);
  return steps;
}

bool starts_from(const Graph& model, const fs::path& folder) {
  std::error_code unknown;
  return model.adapter && fs::equivalent(model.adapter->path().parent_path(), folder, unknown);
}

uint64_t state_bytes(const Graph& model) {
  uint64_t bytes = 0;
  for (const Parameter& parameter : model.parameters)
    bytes += parameter.requires_grad ? parameter.bytes() : 0;
  return std::size(kSavedArrays) * bytes;
}

void write_state(const fs::path& folder, const Graph& model, OptimizerState& optimizer,
                 const RunIdentity& identity, bool is_temporary) {
  std::vector<SafetensorsWriter::Tensor> tensors;
  for (const ParameterId id : optimizer.ids()) {
    const Parameter& parameter = model.parameters[id];
    for (const auto& [array, name] : kSavedArrays)
      tensors.push_back({state_name(parameter, name), Encoding::f32, {parameter.elements()}});
  }
  SafetensorsWriter writer(folder / kStateArrays, tensors);
  for (const ParameterId id : optimizer.ids()) {
    for (const auto& [array, name] : kSavedArrays) append(writer, model, optimizer, id, array);
  }
  writer.commit();
  const TrainDataset& dataset = identity.dataset;
  ResumeState::Identity run = identity.settings;
  run.push_back(rows_field(dataset, dataset.count()));
  const Json index =
      ResumeState::document(run, {{"sha256", arrays_digest(folder)},
                                  {"temporary", is_temporary},
                                  {kRowsRead, dataset.is_whole() ? Json() : dataset.count()}});
  write_file(folder / kStateIndex, index.dump(2) + "\n");
}

StateMatch match_state(const fs::path& folder, const RunIdentity& identity) {
  const ResumeState saved(folder / kStateIndex);
  const ResumeState::Field rows =
      rows_field(identity.dataset, saved[kRowsRead].integer_or(INT64_MAX, 1, INT64_MAX));
  const bool tokenization_changed =
      saved.is_from_first_release() && saved.saved_value(rows) != rows.value;
  ResumeState::Identity compared = identity.settings;
  if (!tokenization_changed) {
    compared.push_back(rows);
  } else if (identity.has_default_steps) {
    // A different tokenization can change the number of rows, and so the steps per epoch.
    std::erase_if(compared, [&](const ResumeState::Field& field) {
      return field.key == OptimizerSchedule::kIdentityKey &&
             OptimizerSchedule::differ_only_in_steps(saved.saved_value(field), field.value);
    });
  }
  return {saved.mismatch(compared), tokenization_changed, saved["temporary"].boolean_or(false),
          saved.is_from_first_release()};
}

void check_state(const fs::path& folder) {
  if (ResumeState(folder / kStateIndex)["sha256"].string() != arrays_digest(folder))
    fail("--resume: {} is damaged", printable((folder / kStateArrays).string()));
}

void read_state(const fs::path& folder, const Graph& model, OptimizerState& optimizer,
                Transport& ranks) {
  std::optional<File> file;
  std::map<std::string, TensorInfo> tensors;
  if (ranks.rank() == 0) {
    file = File::open_to_read(folder / kStateArrays);
    for (const TensorInfo& tensor : read_safetensors_header(*file)) tensors[tensor.name] = tensor;
  }
  for (const ParameterId id : optimizer.ids()) {
    const Parameter& parameter = model.parameters[id];
    for (const auto& saved : kSavedArrays) {
      const std::string name = state_name(parameter, saved.second);
      const TensorInfo& tensor = tensors[name];
      if (file && tensor.bytes != parameter.bytes())
        fail("--resume: {} lacks {}", printable(file->path().string()), name);
      for_each_element_chunk(parameter, [&](int64_t first, std::span<float> values) {
        if (file)
          file->read_at(tensor.offset + first * sizeof(float), std::as_writable_bytes(values));
        ranks.broadcast(std::as_writable_bytes(values));
        optimizer.write(saved.first, id, first, values);
      });
    }
  }
}

void write_adapter(const fs::path& folder, const Graph& model, OptimizerState& optimizer,
                   const AdapterFiles& adapter, const AdapterBaseModel& base) {
  std::vector<SafetensorsWriter::Tensor> tensors;
  const std::string prefix(AdapterFiles::kPrefix);
  for (const ParameterId id : optimizer.ids()) {
    const Parameter& parameter = model.parameters[id];
    const Matrix whole = parameter.source().full_matrix();
    // The slices of a fused layer are consecutive, and form one tensor.
    if (parameter.source().rows_before > 0) continue;
    tensors.push_back({prefix + parameter.name, Encoding::f32, {whole.rows, whole.columns}});
  }
  const std::map<std::string, TensorInfo> unused = unused_adapter_tensors(model, adapter);
  for (const auto& [name, tensor] : unused) {
    const std::optional<Encoding> encoding = encoding_of_dtype(tensor.dtype);
    if (!encoding) fail("tensor {} is {}, but must be BF16, F16 or F32", quote(name), tensor.dtype);
    tensors.push_back({prefix + name, *encoding, tensor.shape});
  }
  SafetensorsWriter writer(folder / AdapterFiles::kWeightsFile, tensors, base.metadata());
  for (const ParameterId id : optimizer.ids())
    append(writer, model, optimizer, id, OptimizerState::Array::weights);
  for (const auto& [name, tensor] : unused) {
    std::vector<std::byte> bytes(tensor.bytes);
    adapter.file->read_at(tensor.offset, bytes);
    writer.write(bytes);
  }
  writer.commit();
  write_file(folder / AdapterConfig::kFile, adapter.config.document().dump(2) + "\n");
}

}  // namespace shardfit::train
