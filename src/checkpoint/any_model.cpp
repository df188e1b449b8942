#include "checkpoint/any_model.h"

#include <algorithm>

#include "base/error.h"
#include "base/limits.h"
#include "base/python_json.h"
#include "base/strings.h"
#include "checkpoint/safetensors_writer.h"

namespace shardfit {
namespace {

Json read_config(hub::Source& source) {
  const std::string folder = printable(source.folder().string());
  const std::optional<fs::path> path = source.fetch("config.json", limits::kConfigBytes);
  if (!path) fail("{} has no config.json: {}", folder, source.absence_hint());
  Json config = read_python_json(*path, limits::kConfigBytes);
  if (config.get_if<Json::Object>() == nullptr) fail("{}/config.json must hold an object", folder);
  return config;
}

}  // namespace

AnyModel::AnyModel(std::shared_ptr<hub::Source> source, const Reporter& reporter)
    : source_(std::move(source)),
      config_(read_config(*source_)),
      checkpoint_(source_, reporter),
      type_(config()["model_type"].string_or("")) {
  for (const auto& [name, tensor] : checkpoint_.tensors()) {
    if (embedding_ == nullptr && is_token_table(tensor)) embedding_ = &tensor;
  }
}

std::vector<const TensorInfo*> AnyModel::tensors() const {
  std::vector<const TensorInfo*> all;
  for (const auto& [name, tensor] : checkpoint_.tensors()) all.push_back(&tensor);
  std::ranges::stable_sort(all, in_layer_order, &TensorInfo::name);
  return all;
}

bool AnyModel::is_tied_copy(const TensorInfo& tensor) const {
  return embedding_ != nullptr && role_of(tensor) == Role::head &&
         config()["tie_word_embeddings"].boolean_or(true) && checkpoint_.equal(tensor, *embedding_);
}

std::string encoding_name(const Matrix& matrix) {
  const Scaling& scaling = matrix.scaling;
  if (!is_quantized(matrix.encoding)) return ascii_lower(plain_dtype(matrix.encoding));
  const bool is_float = matrix.encoding <= Encoding::e2m1;
  std::string name = fmt::format("{}{}", is_float ? "fp" : "int", bits_of(matrix.encoding));
  if (scaling.divided) return "nv" + name;
  if (scaling.type == ScaleType::e8m0 && scaling.block_rows == 1) return "mx" + name;
  if (scaling.zero_points) name += "_asym";
  const bool whole_rows = scaling.group == matrix.columns;
  if (scaling.block_rows == 1) {
    return whole_rows ? name + "_channel" : fmt::format("{}_g{}", name, scaling.group);
  }
  if (whole_rows && scaling.block_rows == matrix.rows) return name + "_tensor";
  return fmt::format("{}_block{}x{}", name, scaling.block_rows, scaling.group);
}

}  // namespace shardfit
