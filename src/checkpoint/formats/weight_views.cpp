// Implements the views of a `StoredWeight`: row slices, members of a stack, and transposes.
#include "checkpoint/formats/stored_weight.h"

namespace shardfit {

StoredRange StoredWeight::range_of(Plane plane) const {
  const TensorInfo& tensor = tensors.at(plane);
  const Range bytes = full_matrix().extent(plane, {rows_before, rows_before + matrix.rows});
  return {tensor.shard, tensor.offset + bytes.begin, static_cast<uint64_t>(bytes.size())};
}

std::vector<const TensorInfo*> StoredWeight::all_tensors() const {
  std::vector<const TensorInfo*> all;
  all.reserve(tensors.size() + 1);
  for (const auto& entry : tensors) all.push_back(&entry.second);
  if (shape_tensor) all.push_back(&*shape_tensor);
  return all;
}

Matrix StoredWeight::full_matrix() const {
  Matrix all = matrix;
  all.rows += rows_before + rows_after;
  all.scaling.skipped_rows = 0;
  return all;
}

StoredWeight StoredWeight::slice(Range rows) const {
  if (shape.size() == 1) {
    TensorInfo tensor = tensors.at(Plane::codes);
    const uint64_t element_bytes = tensor.bytes / shape.front();
    tensor.shape = {rows.size()};
    tensor.offset += rows.begin * element_bytes;
    tensor.bytes = rows.size() * element_bytes;
    return unquantized_weight(tensor);
  }
  StoredWeight part = *this;
  part.shape = {rows.size(), matrix.columns};
  part.matrix = matrix.slice(rows);
  part.rows_before += rows.begin;
  part.rows_after += matrix.rows - rows.end;
  return part;
}

StoredWeight StoredWeight::in_stack(int64_t index) const {
  StoredWeight other = *this;
  for (auto& entry : other.tensors) entry.second.offset += index * entry.second.bytes;
  if (other.shape_tensor) other.shape_tensor->offset += index * other.shape_tensor->bytes;
  return other;
}

StoredWeight StoredWeight::transposed() const {
  StoredWeight result = *this;
  result.shape = {matrix.columns, matrix.rows};
  result.matrix = {matrix.encoding, matrix.columns, matrix.rows};
  result.layout = StorageLayout::transposed;
  if (is_quantized(matrix.encoding)) {
    result.matrix.encoding = Encoding::f32;
    result.quantized_source = std::make_shared<const StoredWeight>(*this);
  }
  return result;
}

StoredWeight first_of_stack(TensorInfo stack, int64_t count, std::vector<int64_t> shape) {
  stack.shape = std::move(shape);
  stack.bytes /= count;
  return unquantized_weight(stack);
}

bool has_squeezed_shape(const TensorInfo& tensor, std::vector<int64_t> shape) {
  std::vector<int64_t> stored = tensor.shape;
  std::erase(stored, 1);
  std::erase(shape, 1);
  return stored == shape;
}

}  // namespace shardfit
