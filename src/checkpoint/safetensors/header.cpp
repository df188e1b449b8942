#include "checkpoint/safetensors/header.h"

#include <fmt/ranges.h>
#include <simdjson.h>

#include <algorithm>
#include <cstring>
#include <map>
#include <new>
#include <numeric>

#include "base/error.h"
#include "base/limits.h"
#include "base/strings.h"
#include "hub/source.h"

namespace shardfit {
namespace {

namespace dom = simdjson::dom;

constexpr uint64_t kPrefixBytes = 8;

// Parses an object that lives as long as `parser`.
dom::object parse_object(dom::parser& parser, std::string_view json, std::string_view where) {
  dom::object object;
  simdjson::error_code error = parser.allocate(json.size(), limits::kJsonDepth + 1);
  if (error == simdjson::SUCCESS) error = parser.parse(json.data(), json.size()).get(object);
  if (error == simdjson::MEMALLOC) throw std::bad_alloc();
  if (error == simdjson::DEPTH_ERROR) {
    fail("{} is nested deeper than the limit of {} levels", where, limits::kJsonDepth);
  }
  if (error != simdjson::SUCCESS) {
    if (!is_utf8(json)) error = simdjson::UTF8_ERROR;  // UTF-16 trips other checks first.
    fail("{} is not a valid JSON object ({}); download or save it again", where,
         simdjson::error_message(error));
  }
  return object;
}

void check_tensor_count(size_t count, std::string_view where) {
  if (count <= limits::kTensors) return;
  fail("{} lists more than the limit of {} tensors", where, limits::kTensors);
}

std::optional<std::vector<int64_t>> read_sizes(dom::element entry, std::string_view key) {
  dom::array items;
  if (entry[key].get(items) != simdjson::SUCCESS) return std::nullopt;
  std::vector<int64_t> values;
  for (const dom::element item : items) {
    if (item.get(values.emplace_back()) != simdjson::SUCCESS || values.back() < 0) {
      return std::nullopt;
    }
  }
  return values;
}

TensorInfo parse_tensor(std::string_view name, dom::element entry, std::string_view where) {
  static const std::map<std::string_view, uint64_t> kBits = {
      {"F4", 4},      {"F6_E2M3", 6}, {"F6_E3M2", 6},     {"BOOL", 8},        {"U8", 8},
      {"I8", 8},      {"F8_E4M3", 8}, {"F8_E4M3FNUZ", 8}, {"F8_E5M2FNUZ", 8}, {"F8_E5M2", 8},
      {"F8_E8M0", 8}, {"U16", 16},    {"I16", 16},        {"F16", 16},        {"BF16", 16},
      {"U32", 32},    {"I32", 32},    {"F32", 32},        {"U64", 64},        {"I64", 64},
      {"F64", 64},    {"C64", 64}};
  std::string_view dtype;
  auto shape = read_sizes(entry, "shape");
  const auto offsets = read_sizes(entry, "data_offsets");
  if (entry["dtype"].get(dtype) != simdjson::SUCCESS || !shape || !offsets ||
      offsets->size() != 2 || offsets->back() < offsets->front()) {
    fail("{}: tensor {} needs a dtype, a shape and two ascending data_offsets", where, quote(name));
  }
  const auto known = kBits.find(dtype);
  if (known == kBits.end())
    fail("{}: tensor {} has the unknown dtype {}", where, quote(name), quote(dtype));

  uint64_t bits = known->second;
  bool overflow = false;
  for (const int64_t size : *shape) overflow |= __builtin_mul_overflow(bits, size, &bits);
  const uint64_t bytes = offsets->back() - offsets->front();
  if (overflow || bits % 8 != 0 || bits / 8 != bytes) {
    fail("{}: tensor {} has {} bytes, which its shape and dtype contradict", where, quote(name),
         bytes);
  }
  return {std::string(name), std::string(dtype), std::move(*shape),
          static_cast<uint64_t>(offsets->front()), bytes};
}

}  // namespace

int64_t element_count(const std::vector<int64_t>& shape) {
  // Unsigned, as the other axes of an empty tensor may overflow.
  return std::accumulate(shape.begin(), shape.end(), uint64_t{1}, std::multiplies<>());
}

std::string shape_text(const std::vector<int64_t>& shape) {
  constexpr size_t kMaxShownAxes = 8;
  const auto shown = std::span(shape).first(std::min(shape.size(), kMaxShownAxes));
  return fmt::format("[{}]", fmt::join(shown, ", "));
}

std::optional<Encoding> encoding_of_dtype(std::string_view dtype) {
  if (dtype == "F32") return Encoding::f32;
  if (dtype == "F16") return Encoding::f16;
  if (dtype == "BF16") return Encoding::bf16;
  return std::nullopt;
}

const char* unquantized_dtype(Encoding encoding) {
  return encoding == Encoding::f32 ? "F32" : encoding == Encoding::f16 ? "F16" : "BF16";
}

uint64_t safetensors_header_end(std::string_view start, uint64_t file_bytes,
                                std::string_view where) {
  check_not_lfs_pointer(start, where);
  if (std::min<uint64_t>(start.size(), file_bytes) < kPrefixBytes) {
    fail("{} is truncated: it has no safetensors header; download it again", where);
  }
  uint64_t length = 0;
  std::memcpy(&length, start.data(), kPrefixBytes);
  if (length > limits::kHeaderBytes) {
    fail(
        "{} is not a valid safetensors file: its header claims {} bytes, above the limit of 100 MB",
        where, length);
  }
  if (length > file_bytes - kPrefixBytes) {
    fail("{} is truncated: it ends inside its header; download it again", where);
  }
  return kPrefixBytes + length;
}

std::vector<TensorInfo> parse_safetensors_header(std::string_view header, uint64_t file_bytes,
                                                 std::string_view where) {
  dom::parser parser;
  const dom::object entries =
      parse_object(parser, header.substr(kPrefixBytes), fmt::format("the header of {}", where));
  check_tensor_count(entries.size(), where);
  std::vector<TensorInfo> tensors;
  tensors.reserve(entries.size());
  for (const auto entry : entries) {
    if (entry.key != "__metadata__") tensors.push_back(parse_tensor(entry.key, entry.value, where));
  }

  std::ranges::sort(tensors, {}, [](const auto& t) { return std::pair(t.offset, t.bytes); });
  uint64_t end = header.size();
  for (TensorInfo& tensor : tensors) {
    tensor.offset += header.size();
    if (tensor.offset != end) {
      fail("{}: tensor {} {} the one before it", where, quote(tensor.name),
           tensor.offset < end ? "overlaps" : "leaves a gap after");
    }
    end += tensor.bytes;
    if (end > file_bytes) {
      fail("{} is truncated: it has {} bytes, but tensor {} ends at {}; download it again", where,
           file_bytes, quote(tensor.name), end);
    }
  }
  if (end < file_bytes) {
    fail("{} has {} bytes after its last tensor; download it again", where, file_bytes - end);
  }
  return tensors;
}

std::vector<TensorInfo> read_safetensors_header(const File& file) {
  const std::string where = printable(file.path().string());
  const auto start = [&](uint64_t bytes) {
    std::string text(std::min(bytes, file.size()), '\0');
    file.read_at(0, std::as_writable_bytes(std::span(text)));
    return text;
  };
  const uint64_t end = safetensors_header_end(start(4 * kKiB), file.size(), where);
  return parse_safetensors_header(start(end), file.size(), where);
}

ShardIndex parse_shard_index(std::string_view json, std::string_view where) {
  dom::parser parser;
  dom::object map;
  const dom::object root = parse_object(parser, without_byte_order_mark(json), where);
  if (root["weight_map"].get(map) != simdjson::SUCCESS || map.size() == 0) {
    fail("{} needs a 'weight_map' from tensor names to files", where);
  }
  check_tensor_count(map.size(), where);

  std::map<std::string_view, int> file_indices;
  for (const auto entry : map) {
    if (!entry.value.is_string()) fail("{}: {} must name a file", where, quote(entry.key));
    file_indices.emplace(entry.value.get_string().value_unsafe(), 0);
  }
  ShardIndex index;
  for (auto& [file, file_index] : file_indices) {
    hub::check_file_name(file, where);
    file_index = static_cast<int>(index.files.size());
    index.files.emplace_back(file);
  }
  for (const auto entry : map) {
    index.tensors.emplace_back(entry.key, file_indices.at(entry.value.get_string().value_unsafe()));
  }
  return index;
}

}  // namespace shardfit
