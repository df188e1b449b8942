#include "train/checkpoints.h"

#include <algorithm>

#include "base/error.h"
#include "base/strings.h"
#include "checkpoint/adapter_files.h"
#include "checkpoint/safetensors_writer.h"
#include "hub/checksum.h"
#include "train/stored_floats.h"
#include "verify/replay.h"

namespace shardfit::train {
namespace {

constexpr int64_t kStateVersion = 1;
constexpr std::string_view kCheckpoint = "checkpoint-";
constexpr const char* kStateIndex = "training_state.json";
constexpr const char* kStateArrays = "training_state.safetensors";
constexpr std::pair<Learned::Array, const char*> kSavedArrays[] = {
    {Learned::Array::weights, "weights"},
    {Learned::Array::means, "means"},
    {Learned::Array::squares, "squares"}};

// The parts of a fused layer's adapter share a name, and differ in their first row.
std::string state_name(const Parameter& parameter, const char* array) {
  return fmt::format("{}/{}/{}", parameter.name, parameter.source().rows_before, array);
}

void for_each_run(const Parameter& parameter,
                  const std::function<void(int64_t, std::span<float>)>& visit) {
  std::vector<float> values;
  for (int64_t first = 0; first < parameter.elements(); first += kPieceFloats) {
    values.resize(std::min(kPieceFloats, parameter.elements() - first));
    visit(first, values);
  }
}

void append(SafetensorsWriter& writer, const Description& model, Learned& learned, ParameterId id,
            Learned::Array array) {
  for_each_run(model.parameters[id], [&](int64_t first, std::span<float> values) {
    learned.read(array, id, first, values);
    if (!is_finite(values))
      fail<CheckError>("{} is no longer finite, so it is not saved", model.parameters[id].name);
    writer.write(std::as_bytes(values));
  });
}

std::string arrays_digest(const fs::path& folder) {
  const File file = File::open_to_read(folder / kStateArrays);
  return hub::digest_of(file, 0, file.size());
}

}  // namespace

fs::path checkpoint_path(const fs::path& output, int64_t step) {
  return output / fmt::format("{}{}", kCheckpoint, step);
}

std::vector<int64_t> checkpoint_steps(const fs::path& output) {
  std::vector<int64_t> steps;
  std::error_code absent;
  for (const auto& entry : fs::directory_iterator(output, absent)) {
    const std::string name = entry.path().filename();
    const auto step = name.starts_with(kCheckpoint) ? parse_integer(name.substr(kCheckpoint.size()))
                                                    : std::nullopt;
    if (step > 0 && fs::exists(checkpoint_path(output, *step) / kStateIndex, absent))
      steps.push_back(*step);
  }
  std::ranges::sort(steps);
  return steps;
}

uint64_t state_bytes(const Description& model) {
  uint64_t bytes = 0;
  for (const Parameter& parameter : model.parameters)
    bytes += parameter.trains ? parameter.bytes() : 0;
  return std::size(kSavedArrays) * bytes;
}

void write_state(const fs::path& folder, const Description& model, Learned& learned,
                 const Json::Object& identity) {
  std::vector<SafetensorsWriter::Tensor> tensors;
  for (const ParameterId id : learned.ids()) {
    for (const auto& [array, name] : kSavedArrays) {
      tensors.push_back({state_name(model.parameters[id], name),
                         Encoding::f32,
                         {model.parameters[id].elements()}});
    }
  }
  SafetensorsWriter writer(folder / kStateArrays, tensors);
  for (const ParameterId id : learned.ids()) {
    for (const auto& [array, name] : kSavedArrays) append(writer, model, learned, id, array);
  }
  writer.commit();
  const Json index = Json::Object{
      {"format_version", kStateVersion}, {"sha256", arrays_digest(folder)}, {"run", identity}};
  write_file(folder / kStateIndex, index.dump(2) + "\n");
}

void check_state(const fs::path& folder, const Json::Object& identity) {
  const std::string shown = printable(folder.string());
  const Json index = Json::read(folder / kStateIndex, limits::kConfigBytes);
  const JsonField root(index, shown + "/" + kStateIndex);
  if (root["format_version"].integer(1, INT64_MAX) > kStateVersion) {
    root["format_version"].reject(
        fmt::format("is newer than {}, the last that this program reads", kStateVersion));
  }
  for (const auto& [difference, value] : identity) {
    if (root["run"][difference].json() == value) continue;
    fail(
        "--resume: {} is of a run with {}; give that run's flags and files, or pass --overwrite "
        "without --resume",
        shown, difference);
  }
  if (root["sha256"].string() != arrays_digest(folder))
    fail("--resume: {}/{} is damaged", shown, kStateArrays);
}

void read_state(const fs::path& folder, const Description& model, Learned& learned,
                Transport& ranks) {
  std::optional<File> file;
  std::map<std::string, TensorInfo> tensors;
  if (ranks.rank() == 0) {
    for (const TensorInfo& tensor :
         read_safetensors_header(file.emplace(File::open_to_read(folder / kStateArrays)))) {
      tensors[tensor.name] = tensor;
    }
  }
  for (const ParameterId id : learned.ids()) {
    const Parameter& parameter = model.parameters[id];
    for (const auto& saved : kSavedArrays) {
      const std::string name = state_name(parameter, saved.second);
      const TensorInfo& tensor = tensors[name];
      if (file && tensor.bytes != parameter.bytes())
        fail("--resume: {} lacks {}", printable(file->path().string()), name);
      for_each_run(parameter, [&](int64_t first, std::span<float> values) {
        if (file)
          file->read_at(tensor.offset + first * sizeof(float), std::as_writable_bytes(values));
        ranks.broadcast(std::as_writable_bytes(values));
        learned.write(saved.first, id, first, values);
      });
    }
  }
}

void write_adapter(const fs::path& folder, const Description& model, Learned& learned,
                   const Json& config) {
  std::vector<SafetensorsWriter::Tensor> tensors;
  for (const ParameterId id : learned.ids()) {
    const Parameter& parameter = model.parameters[id];
    const Matrix whole = parameter.source().whole();
    if (parameter.source().rows_before > 0)
      continue;  // The parts of a fused layer's follow one another.
    tensors.push_back({std::string(AdapterFiles::kPrefix) + parameter.name,
                       Encoding::f32,
                       {whole.rows, whole.columns}});
  }
  SafetensorsWriter writer(folder / AdapterFiles::kWeightsFile, tensors);
  for (const ParameterId id : learned.ids())
    append(writer, model, learned, id, Learned::Array::weights);
  writer.commit();
  write_file(folder / AdapterConfig::kFile, config.dump(2) + "\n");
}

}  // namespace shardfit::train
