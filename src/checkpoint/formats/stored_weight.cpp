#include "checkpoint/formats/stored_weight.h"

#include <algorithm>
#include <cstring>
#include <set>

#include "base/error.h"
#include "checkpoint/tensor_roles.h"

namespace shardfit {
namespace {

using Shape = std::vector<int64_t>;

constexpr std::string_view kWeight = ".weight";

Matrix matrix_of(Encoding encoding, const Shape& shape) {
  if (shape.empty()) return {encoding, 1, 1};
  return {encoding, element_count({shape.begin(), shape.end() - 1}), shape.back()};
}

Shape with_last(Shape shape, int64_t size) {
  shape.back() = size;
  return shape;
}

std::optional<ScaleType> scale_type_of(std::string_view dtype) {
  if (dtype == "F32") return ScaleType::f32;
  if (dtype == "F16") return ScaleType::f16;
  if (dtype == "BF16") return ScaleType::bf16;
  if (dtype == "F8_E4M3") return ScaleType::e4m3;
  if (dtype == "F8_E8M0" || dtype == "U8") return ScaleType::e8m0;
  return std::nullopt;
}

std::string module_of(const std::string& name) {
  return name.ends_with(kWeight) ? name.substr(0, name.size() - kWeight.size()) : name;
}

bool method_matches_tensor(QuantMethod method, std::string_view codes) {
  if (codes.ends_with(".qweight")) return method == QuantMethod::gptq || method == QuantMethod::awq;
  if (codes.ends_with("_blocks")) return method == QuantMethod::mxfp4;
  return method == QuantMethod::compressed_tensors ||
         (method == QuantMethod::fp8 && !codes.ends_with("_packed"));
}

/// Finds the tensors of one quantized weight, or of the first weight of a stack, and checks them
/// against the format.
class StoredWeightBuilder {
 public:
  StoredWeightBuilder(const Checkpoint& checkpoint, const QuantizationConfig& config,
                      const std::string& name, const ModuleFormat& format, const TensorInfo& codes,
                      const Shape& shape, ExpertStacking stacking)
      : checkpoint_(checkpoint),
        config_(config),
        format_(format.weight.value_or(WeightFormat())),
        codes_(codes),
        stacking_(stacking),
        bits_(bits_of(format_.encoding)),
        weight_{name, shape} {
    if (!format.weight || !method_matches_tensor(config.method, codes.name)) {
      reject(codes, fmt::format("is {} and looks quantized, but {}", codes.dtype,
                                config.method == QuantMethod::none
                                    ? "config.json has no quantization_config"
                                    : "quantization_config does not describe it so"));
    }
    // A size of zero would let the other axes be of any size.
    if (codes.shape.size() < 2 || codes.bytes == 0) {
      reject(codes, fmt::format("has the shape {}, which is no matrix", shape_text(codes.shape)));
    }
    weight_.tensors[Plane::codes] = codes;
  }

  StoredWeight run() && {
    if (config_.method == QuantMethod::compressed_tensors) {
      match_compressed_tensors();
    } else if (config_.method == QuantMethod::fp8) {
      match_fp8();
    } else if (config_.method == QuantMethod::mxfp4) {
      match_mxfp4();
    } else {
      match_gptq_or_awq(module_of(weight_.name));
    }
    if (stacking_.count > 0) {
      for (auto& entry : weight_.tensors) entry.second.bytes /= stacking_.weights();
      if (weight_.shape_tensor) weight_.shape_tensor->bytes /= stacking_.weights();
    }
    return std::move(weight_);
  }

 private:
  void match_compressed_tensors() {
    const bool is_integer = format_.encoding >= Encoding::uint8;
    if (is_integer && codes_.name != weight_.name) {
      add_packed_codes();
    } else if (format_.encoding == Encoding::e2m1) {
      set_shape(Encoding::e2m1, with_last(codes_.shape, 2 * codes_.shape.back()));
      expect(codes_, "U8", with_last(weight_.shape, ceil_div(matrix().columns, 2)));
    } else {
      set_shape(is_integer ? Encoding::int8 : Encoding::e4m3, codes_.shape);
      expect(codes_, is_integer ? "I8" : "F8_E4M3", weight_.shape);
    }
    add_scales(weight_.name + "_scale", scales_shape());
    if (format_.zero_points) add_zero_points();
    if (format_.has_global_scale)
      add_plane(Plane::global_scale, weight_.name + "_global_scale", "F32", {1});
    const std::string g_idx_name = weight_.name + "_g_idx";
    matrix().scaling.act_order = format_.act_order || checkpoint_.find(g_idx_name) != nullptr;
    if (matrix().scaling.act_order) {
      if (matrix().encoding < Encoding::uint8)
        reject(codes_, "has a g_idx permutation, but is not packed");
      add_plane(Plane::permutation, g_idx_name, "I32", {matrix().columns});
    }
  }

  void match_fp8() {
    set_shape(Encoding::e4m3, codes_.shape);
    expect(codes_, "F8_E4M3", weight_.shape);
    add_scales(weight_.name + "_scale_inv", scales_shape());
  }

  void match_mxfp4() {
    constexpr int64_t kBlockBytes = 16;
    const Shape stored(codes_.shape.begin(), codes_.shape.end() - 1);
    set_shape(Encoding::e2m1, with_last(stored, 2 * kBlockBytes * stored.back()));
    if (matrix().columns % (2 * kBlockBytes) != 0) {
      reject(codes_, fmt::format("cannot hold rows of {} weights", matrix().columns));
    }
    const Shape scales = with_last(weight_.shape, matrix().groups());
    Shape blocks = scales;
    blocks.push_back(kBlockBytes);
    expect(codes_, "U8", blocks);
    add_plane(Plane::scales, weight_.name + "_scales", "U8", scales);
    matrix().scaling.type = ScaleType::e8m0;
  }

  void match_gptq_or_awq(const std::string& module) {
    const bool is_awq = config_.method == QuantMethod::awq;
    weight_.layout = is_awq            ? StorageLayout::awq
                     : config_.gptq_v2 ? StorageLayout::gptq_v2
                                       : StorageLayout::gptq;
    const TensorInfo* g_idx = is_awq ? nullptr : checkpoint_.find(module + ".g_idx");
    const Shape& stored = codes_.shape;
    const int64_t inputs = g_idx != nullptr && g_idx->shape.size() == 1 && g_idx->bytes > 0
                               ? g_idx->shape[0]
                               : stored[0] * 32 / bits_;
    set_shape(format_.encoding,
              is_awq ? Shape{stored[1] * 8, stored[0]} : Shape{stored[1], inputs});
    const int64_t rows = matrix().rows;
    const int64_t columns = matrix().columns;
    expect(codes_, "I32",
           is_awq ? Shape{columns, packed_words(rows)} : Shape{packed_words(columns), rows});
    add_scales(module + ".scales", {matrix().groups(), rows});
    add_plane(Plane::zero_points, module + ".qzeros", "I32",
              {matrix().groups(), packed_words(rows)});
    matrix().scaling.act_order = format_.act_order && matrix().groups() > 1;
    if (g_idx != nullptr || matrix().scaling.act_order) {
      add_plane(Plane::permutation, module + ".g_idx", "I32", {columns});
    }
  }

  Matrix& matrix() { return weight_.matrix; }

  [[noreturn]] void reject(const TensorInfo& tensor, std::string_view problem) const {
    fail("{}: tensor {} {}", checkpoint_.file_of(tensor), quote(tensor.name), problem);
  }

  const TensorInfo& require(const std::string& name) const {
    if (const TensorInfo* tensor = checkpoint_.find(name)) return *tensor;
    fail("{} lacks the tensor {}, which its config calls for beside {}", checkpoint_.folder(),
         quote(name), quote(codes_.name));
  }

  void expect(const TensorInfo& tensor, std::string_view dtype, Shape shape) const {
    if (tensor.dtype != dtype) {
      const bool is_dense = &tensor == &codes_ && encoding_of_dtype(tensor.dtype);
      reject(tensor, fmt::format("is {}, but the config calls for {}{}", tensor.dtype, dtype,
                                 is_dense ? "; save the model compressed, or correct that" : ""));
    }
    if (stacking_.count > 0) {
      shape.front() *= stacking_.fused;
      shape.insert(shape.begin(), stacking_.count);
      if (&tensor != &codes_ && has_squeezed_shape(tensor, shape)) return;
    }
    // Quantization tools give a scalar or a single column several different shapes.
    const bool is_single = element_count(shape) == 1 &&
                           std::ranges::count(tensor.shape, 1) == std::ssize(tensor.shape);
    const bool is_column =
        shape.back() == 1 && tensor.shape == Shape(shape.begin(), shape.end() - 1);
    if (tensor.shape == shape || (&tensor != &codes_ && (is_single || is_column))) return;
    reject(tensor, fmt::format("has the shape {}, but the config calls for {}",
                               shape_text(tensor.shape), shape_text(shape)));
  }

  void add_plane(Plane plane, const std::string& name, std::string_view dtype, const Shape& shape) {
    TensorInfo tensor = require(name);
    expect(tensor, dtype, shape);
    tensor.shape = shape;
    weight_.tensors[plane] = std::move(tensor);
  }

  /// `implied` is the shape that the tensors suggest. It is used if the caller gave no shape.
  void set_shape(Encoding encoding, const Shape& implied) {
    if (weight_.shape.empty()) weight_.shape = implied;
    if (weight_.shape.size() < 2 || std::ranges::min(weight_.shape) < 1 ||
        std::ranges::max(weight_.shape) > INT32_MAX / 8) {
      reject(codes_, fmt::format("cannot be a weight of {}", shape_text(weight_.shape)));
    }
    matrix() = matrix_of(encoding, weight_.shape);
    const auto size = [](int64_t asked, int64_t all) {
      return asked == WeightFormat::kWholeAxis ? all : std::min(asked, all);
    };
    matrix().scaling = {.block_rows = size(format_.block_rows, rows_per_matrix()),
                        .group = size(format_.group, matrix().columns),
                        .zero_points = format_.zero_points,
                        .has_global_scale = format_.has_global_scale};
    if (rows_per_matrix() < matrix().rows && rows_per_matrix() % matrix().scaling.block_rows != 0) {
      reject(codes_, "stacks matrices whose last blocks are partial, which is not supported");
    }
  }

  /// Returns the rows of one expert if the weight is a stack, and all rows otherwise.
  int64_t rows_per_matrix() const { return weight_.shape.end()[-2]; }

  Shape scales_shape() {
    Shape shape = with_last(weight_.shape, matrix().groups());
    shape.end()[-2] = ceil_div(rows_per_matrix(), matrix().scaling.block_rows);
    return shape;
  }

  int64_t packed_words(int64_t fields) const {
    if (weight_.layout == StorageLayout::pack_quantized_legacy) return ceil_div(fields, 32 / bits_);
    return ceil_div(fields * bits_, 32);
  }

  void add_scales(const std::string& name, const Shape& shape) {
    const TensorInfo& tensor = require(name);
    const std::optional<ScaleType> type = scale_type_of(tensor.dtype);
    if (!type || (bytes_of(*type) == 1 && matrix().encoding >= Encoding::int8)) {
      reject(tensor, fmt::format("is {}, which is no type for scales of such codes", tensor.dtype));
    }
    matrix().scaling.type = *type;
    add_plane(Plane::scales, name, tensor.dtype, shape);
  }

  void add_packed_codes() {
    const TensorInfo& tensor = require(weight_.name + "_shape");
    expect(tensor, "I64", {2});
    weight_.shape_tensor = tensor;
    Shape implied(2);
    if (weight_.shape.empty()) {
      const std::string bytes = checkpoint_.read(tensor);
      std::memcpy(implied.data(), bytes.data(), bytes.size());
    }
    set_shape(format_.encoding, implied);

    // The format kept its name when fields of 3, 5 and 6 bits began to cross word boundaries.
    weight_.layout = StorageLayout::pack_quantized;
    const int64_t current_words = packed_words(matrix().columns);
    const int64_t legacy_words = ceil_div(matrix().columns, 32 / bits_);
    if (32 % bits_ != 0 && codes_.shape.back() == legacy_words &&
        (legacy_words != current_words || config_.legacy_packing)) {
      weight_.layout = StorageLayout::pack_quantized_legacy;
    }
    expect(codes_, "I32", {matrix().rows, packed_words(matrix().columns)});
  }

  void add_zero_points() {
    const std::string name = weight_.name + "_zero_point";
    // Early releases of compressed-tensors did not pack zero points.
    if (weight_.layout == StorageLayout::native || format_.block_rows != 1 ||
        require(name).dtype == "I8") {
      add_plane(Plane::zero_points, name, "I8", scales_shape());
    } else {
      add_plane(Plane::zero_points, name, "I32", {packed_words(matrix().rows), matrix().groups()});
    }
  }

  const Checkpoint& checkpoint_;
  const QuantizationConfig& config_;
  WeightFormat format_;
  const TensorInfo& codes_;
  ExpertStacking stacking_;
  int bits_;
  StoredWeight weight_;
};

/// The tensor that holds a weight's codes, if the tensors show it to be quantized.
const TensorInfo* find_codes(const Checkpoint& checkpoint, const std::string& name) {
  for (const std::string& packed :
       {name + "_packed", name + "_blocks", module_of(name) + ".qweight"}) {
    if (const TensorInfo* tensor = checkpoint.find(packed)) return tensor;
  }
  const TensorInfo* tensor = checkpoint.find(name);
  if (tensor == nullptr) return nullptr;
  const bool has_quantized_dtype = tensor->shape.size() > 1 && name.ends_with(kWeight) &&
                                   (tensor->dtype == "I8" || tensor->dtype.starts_with("F8"));
  const bool has_scales = checkpoint.find(name + "_scale_inv") != nullptr ||
                          (name.ends_with(kWeight) && checkpoint.find(name + "_scale") != nullptr);
  return has_quantized_dtype || has_scales ? tensor : nullptr;
}

/// Whether the fused weights of a stack were quantized separately, as llm-compressor does, rather
/// than as one matrix, as transformers does.
bool are_quantized_separately(const Checkpoint& checkpoint, QuantMethod method,
                              const std::string& name, const WeightFormat& format,
                              ExpertStacking stacking) {
  if (format.block_rows != WeightFormat::kWholeAxis)
    return method == QuantMethod::compressed_tensors;
  const TensorInfo* scales =
      checkpoint.find(name + (method == QuantMethod::fp8 ? "_scale_inv" : "_scale"));
  return scales != nullptr && !has_squeezed_shape(*scales, {stacking.count});
}

}  // namespace

StoredWeight unquantized_weight(const TensorInfo& tensor) {
  const std::optional<Encoding> encoding = encoding_of_dtype(tensor.dtype);
  return {tensor.name,
          tensor.shape,
          matrix_of(encoding.value_or(Encoding::f32), tensor.shape),
          encoding ? StorageLayout::native : StorageLayout::int8_vector,
          {{Plane::codes, tensor}}};
}

bool is_stored(const Checkpoint& checkpoint, const std::string& name) {
  return checkpoint.find(name) != nullptr || find_codes(checkpoint, name) != nullptr;
}

std::optional<StoredWeight> find_quantized_weight(const Checkpoint& checkpoint,
                                                  const QuantizationConfig& config,
                                                  const std::string& name,
                                                  const ModuleFormat& format, const Shape& shape) {
  const TensorInfo* codes = find_codes(checkpoint, name);
  if (codes == nullptr && format.weight && config.method == QuantMethod::compressed_tensors) {
    // The config says that the weight is quantized, so an unquantized tensor is rejected below.
    codes = checkpoint.find(name);
  }
  if (codes == nullptr) return std::nullopt;
  return StoredWeightBuilder(checkpoint, config, name, format, *codes, shape, {}).run();
}

std::vector<StoredWeight> find_quantized_stack(const Checkpoint& checkpoint,
                                               const QuantizationConfig& config,
                                               const std::string& name, const ModuleFormat& format,
                                               const Shape& shape, ExpertStacking stacking) {
  const TensorInfo* codes = find_codes(checkpoint, name);
  if (codes == nullptr && checkpoint.find(name + "_scale") != nullptr)
    codes = checkpoint.find(name);
  if (codes == nullptr) return {};
  const bool separately = format.weight && are_quantized_separately(checkpoint, config.method, name,
                                                                    *format.weight, stacking);
  const int64_t slices = separately ? 1 : stacking.fused;
  const int64_t rows = shape.front();
  const StoredWeight first =
      StoredWeightBuilder(checkpoint, config, name, format, *codes, {slices * rows, shape.back()},
                          {stacking.count, stacking.fused / slices})
          .run();
  std::vector<StoredWeight> weights;
  weights.reserve(stacking.weights());
  for (int64_t i = 0; i < stacking.weights(); ++i) {
    weights.push_back(
        first.in_stack(i / slices).slice({i % slices * rows, (i % slices + 1) * rows}));
  }
  return weights;
}

std::vector<StoredWeight> quantized_weights(const Checkpoint& checkpoint,
                                            const QuantizationConfig& config) {
  const QuantizationConfig full_config = with_legacy_gptq_config(config, checkpoint);
  std::set<std::string> names;
  for (const auto& [name, tensor] : checkpoint.tensors()) {
    if (name.ends_with(".qweight") || name.ends_with(".weight_packed")) {
      names.insert(std::string(parent_of(name)).append(kWeight));
    } else if (name.ends_with("_blocks") && tensor.dtype == "U8") {
      names.insert(name.substr(0, name.rfind('_')));
    } else if (find_codes(checkpoint, name) == &tensor) {
      names.insert(name);
    }
  }
  std::vector<StoredWeight> weights;
  for (const std::string& name : names) {
    // Without the architecture, a module's class is a guess.
    const std::string module = module_of(name);
    const bool is_embedding = contains_any(leaf_of(module), {"embed"});
    ModuleFormat format = full_config.format_of(module, is_embedding ? "Embedding" : "Linear");
    if (!format.weight)
      format = full_config.format_of(module, is_embedding ? "Linear" : "Embedding");
    weights.push_back(find_quantized_weight(checkpoint, full_config, name, format).value());
  }
  return weights;
}

bool is_activation_scale(std::string_view tensor) {
  constexpr std::string_view kStack = "_proj_";  // As in "experts.down_proj_input_scale".
  std::string_view leaf = leaf_of(tensor);
  if (const size_t at = leaf.find(kStack); at != std::string_view::npos) {
    leaf.remove_prefix(at + kStack.size());
  }
  return is_one_of(
      leaf, {"input_scale", "input_zero_point", "input_global_scale", "k_scale", "k_zero_point",
             "activation_scale", "v_scale", "v_zero_point", "output_scale", "q_scale"});
}

}  // namespace shardfit
