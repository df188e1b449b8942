#include "model/parameters.h"

#include <algorithm>
#include <array>

#include "base/error.h"
#include "base/strings.h"

namespace shardfit {
namespace {

std::string shape_text(const std::vector<int64_t>& shape) {
  constexpr size_t kMostShown = 8;
  std::vector<std::string> sizes;
  for (size_t i = 0; i < std::min(shape.size(), kMostShown); ++i) {
    sizes.push_back(std::to_string(shape[i]));
  }
  return "[" + join(sizes, ", ") + "]";
}

std::string axes_text(const std::vector<Dimension>& dimensions) {
  constexpr std::array kNames = {"hidden", "query heads", "KV heads", "head", "ffn", "vocabulary"};
  std::vector<std::string> names;
  names.reserve(dimensions.size());
  for (const Dimension& dimension : dimensions) {
    names.emplace_back(kNames[static_cast<size_t>(dimension.axis)]);
  }
  return join(names, " by ");
}

}  // namespace

const TensorInfo* ParameterBinder::find(const std::string& name) const {
  // A model saved without its head class has no prefix.
  constexpr std::string_view kPrefix = "model.";
  const TensorInfo* tensor = checkpoint_.find(name);
  if (tensor != nullptr || !name.starts_with(kPrefix)) return tensor;
  return checkpoint_.find(name.substr(kPrefix.size()));
}

Parameter ParameterBinder::bind(const std::string& name, std::vector<Dimension> dimensions) {
  const TensorInfo* tensor = find(name);
  if (tensor == nullptr) {
    fail("{} lacks the tensor {}, which its config.json calls for", checkpoint_.folder(),
         quote(name));
  }
  std::vector<int64_t> shape(dimensions.size());
  std::ranges::transform(dimensions, shape.begin(), &Dimension::size);
  if (tensor->shape != shape) {
    fail("{}: tensor {} has the shape {}, but config.json calls for {} ({})",
         checkpoint_.file_of(*tensor), quote(name), shape_text(tensor->shape), shape_text(shape),
         axes_text(dimensions));
  }
  const std::optional<Encoding> encoding = encoding_of_dtype(tensor->dtype);
  if (!encoding) {
    fail("{}: tensor {} is {}, but only BF16, F16 and F32 are supported",
         checkpoint_.file_of(*tensor), quote(name), tensor->dtype);
  }
  skip(*tensor);
  const Matrix matrix{*encoding, shape.size() == 1 ? 1 : shape.front(), shape.back()};
  return {name, std::move(dimensions), matrix, {tensor->shard, tensor->offset, tensor->bytes}};
}

void ParameterBinder::check_all_used(const std::string& family) const {
  for (const auto& [name, tensor] : checkpoint_.tensors()) {
    // Old checkpoints store this buffer; transformers computes it anew, as we do.
    if (used_.contains(&tensor) || name.ends_with("rotary_emb.inv_freq")) continue;
    fail("{}: tensor {} has no place in the {} model that config.json describes",
         checkpoint_.file_of(tensor), quote(name), family);
  }
}

}  // namespace shardfit
