#include "checkpoint/checkpoint.h"

#include <fmt/ranges.h>
#include <malloc.h>

#include <algorithm>

#include "base/error.h"
#include "base/limits.h"
#include "base/strings.h"
#include "checkpoint/module_names.h"
#include "checkpoint/tensor_roles.h"
#include "checkpoint/writer/file_names.h"

namespace shardfit {
namespace {

size_t hash_of(std::string_view header) {
  return std::hash<std::string_view>()(header);
}

/// Skips the check of the file's size. `add_shard` rejects a truncated file later.
uint64_t header_end(std::string_view start) {
  return safetensors_header_end(start, UINT64_MAX, "");
}

/// The 64-bit FNV-1a hash.
class Fnv1aDigest {
 public:
  void add(std::string_view text) {
    for (const char c : text) hash_ = (hash_ ^ static_cast<uint8_t>(c)) * 0x100000001b3;
  }
  std::string text() const { return fmt::format("{:016x}", hash_); }

 private:
  uint64_t hash_ = 0xcbf29ce484222325;
};

}  // namespace

Checkpoint::Checkpoint(std::shared_ptr<hub::Source> source, const Reporter& reporter)
    : source_(std::move(source)) {
  add_shards(reporter);
  strip_wrapper_names();
  // Otherwise the parser's freed memory would stay resident, in holes between the tensor entries.
  ::malloc_trim(0);
}

void Checkpoint::add_shards(const Reporter& reporter) {
  std::optional<ShardIndex> index;
  if (const auto path = source_->fetch(kShardIndexFile, limits::kIndexBytes)) {
    index = parse_shard_index(read_file(*path, limits::kIndexBytes), display_path(kShardIndexFile));
  }
  // Saving one file over a sharded model leaves the old index behind, and transformers ignores it.
  const bool is_shard = index && std::ranges::count(index->files, kSingleShardFile) > 0;
  if (!is_shard && source_->size(kSingleShardFile)) {
    if (index)
      reporter.warn(
          fmt::format("{} is used, and not the index beside it", display_path(kSingleShardFile)));
    return add_shard(kSingleShardFile);
  }
  if (!index) {
    fail("{} has neither {} nor {}, and weights are read only as safetensors: {}", folder(),
         kSingleShardFile, kShardIndexFile, source_->missing_file_hint());
  }
  for (const std::string& file : index->files) {
    // The first shard has shown that the files can be read, and how long a header is.
    if (shards_.size() == 1) source_->prefetch_headers(index->files, header_end);
    if (!source_->size(file)) {
      fail("{} names {}, which is missing: {}", display_path(kShardIndexFile), quote(file),
           source_->missing_file_hint());
    }
    add_shard(file);
  }
  for (const auto& [name, shard] : index->tensors) {
    if (find(name) != nullptr) continue;
    fail("{} puts tensor {} in {}, which lacks it", display_path(kShardIndexFile), quote(name),
         quote(index->files[shard]));
  }
}

void Checkpoint::add_shard(const std::string& name) {
  const uint64_t bytes = source_->size(name).value();
  std::string header = source_->read(name, 0, 4 * kKiB);
  const uint64_t header_bytes = safetensors_header_end(header, bytes, display_path(name));
  if (header.size() < header_bytes) {
    header += source_->read(name, header.size(), header_bytes - header.size());
  }
  header.resize(header_bytes);

  const int shard = static_cast<int>(shards_.size());
  shards_.push_back({name, bytes, header_bytes, hash_of(header)});
  for (TensorInfo& tensor : parse_safetensors_header(header, bytes, display_path(name))) {
    const auto [entry, is_new] = tensors_.try_emplace(tensor.name);
    if (!is_new) {
      fail("tensor {} is stored twice, in {} and in {}", quote(tensor.name), file_of(entry->second),
           display_path(name));
    }
    if (tensor.name.ends_with("_flat_param")) {
      fail("{}: tensor {} is a buffer that FSDP flattened; save the full state dict instead",
           display_path(name), quote(tensor.name));
    }
    tensor.shard = shard;
    entry->second = std::move(tensor);
  }
  if (tensors_.size() > limits::kTensors) {
    fail("{} has more than the limit of {} tensors", folder(), limits::kTensors);
  }
}

void Checkpoint::strip_wrapper_names() {
  const bool has_ddp_prefix = std::ranges::all_of(tensors_, [](const auto& entry) {
    return without_wrappers(entry.first).starts_with("module.");
  });
  const auto is_wrapped = [](const auto& entry) { return may_have_wrappers(entry.first); };
  if (!has_ddp_prefix && std::ranges::none_of(tensors_, is_wrapped)) return;
  const auto clean = [&](const std::string& name) {
    return has_ddp_prefix ? without_ddp_prefix(without_wrappers(name)) : without_wrappers(name);
  };
  decltype(tensors_) cleaned;
  while (!tensors_.empty()) {
    auto node = tensors_.extract(tensors_.begin());
    const TensorInfo& tensor = node.mapped();
    node.key() = clean(tensor.name);
    if (const auto other = cleaned.find(node.key()); other != cleaned.end()) {
      fail("{}: tensors {} and {} collide as {} without their wrappers' names; keep only one",
           folder(), quote(other->second.name), quote(tensor.name), quote(node.key()));
    }
    cleaned.insert(std::move(node));
  }
  tensors_ = std::move(cleaned);
  for (auto& [name, tensor] : tensors_) tensor.name = name;
}

void Checkpoint::unstack_experts(const std::set<std::string>& kept) {
  std::vector<TensorInfo> stacks;
  std::erase_if(tensors_, [&](const auto& entry) {
    const TensorInfo& tensor = entry.second;
    const bool is_stack =
        tensor.shape.size() == 3 && tensor.bytes > 0 && tower_of(tensor.name).empty() &&
        !kept.contains(tensor.name) &&
        (tensor.name.ends_with(".experts.down_proj") ||
         (tensor.name.ends_with(".experts.gate_up_proj") && tensor.shape[1] % 2 == 0));
    if (is_stack) stacks.push_back(tensor);
    return is_stack;
  });
  for (const TensorInfo& stack : stacks) {
    const auto modules = leaf_of(stack.name) == "down_proj" ? std::vector{"down_proj"}
                                                            : std::vector{"gate_proj", "up_proj"};
    const int64_t count = stack.shape[0] * std::ssize(modules);
    if (tensors_.size() + count > limits::kTensors) {
      fail("{} has more than the limit of {} tensors, once its experts are unstacked", folder(),
           limits::kTensors);
    }
    TensorInfo part = stack;
    part.shape = {stack.shape[1] / std::ssize(modules), stack.shape[2]};
    part.bytes /= count;
    for (int64_t i = 0; i < count; ++i, part.offset += part.bytes) {
      part.name = fmt::format("{}.{}.{}.weight", parent_of(stack.name), i / modules.size(),
                              modules[i % modules.size()]);
      if (tensors_.emplace(part.name, part).second) continue;
      fail("{}: tensors {} and {} hold the same expert; keep only one", folder(), quote(stack.name),
           quote(part.name));
    }
  }
}

const TensorInfo* Checkpoint::find(std::string_view name) const {
  const auto found = tensors_.find(name);
  return found == tensors_.end() ? nullptr : &found->second;
}

std::string Checkpoint::display_path(const std::string& file) const {
  return printable((source_->folder() / file).string());
}

std::string Checkpoint::file_of(const TensorInfo& tensor) const {
  return display_path(shards_[tensor.shard].name);
}

std::string Checkpoint::folder() const {
  return printable(source_->folder().string());
}

std::string Checkpoint::fingerprint(const Json::Object& config) const {
  Fnv1aDigest digest;
  std::map<std::string, Json> settings(config.begin(), config.end());
  settings.erase("transformers_version");
  settings.erase("_name_or_path");
  for (const auto& [key, value] : settings) digest.add(fmt::format("{} {}\n", key, value.dump()));
  for (const auto& [name, tensor] : tensors_)
    digest.add(fmt::format("{} {} [{}]\n", name, tensor.dtype, fmt::join(tensor.shape, ",")));
  return digest.text();
}

std::string Checkpoint::sample_digest(std::span<const File> shards) const {
  constexpr size_t kMaxTensors = 4096;
  constexpr uint64_t kSampleBytes = 256;
  constexpr uint64_t kSamplesPerTensor = 5;
  const size_t stride = ceil_div(tensors_.size(), kMaxTensors);
  Fnv1aDigest digest;
  size_t index = 0;
  for (const auto& [name, tensor] : tensors_) {
    if (index++ % stride != 0) continue;
    std::string sample(std::min(tensor.bytes, kSampleBytes), '\0');
    // The last sample is at the end of the tensor, where the rows of added tokens are.
    for (uint64_t position = 0; position < kSamplesPerTensor; ++position) {
      shards[tensor.shard].read_at(
          tensor.offset + (tensor.bytes - sample.size()) * position / (kSamplesPerTensor - 1),
          std::as_writable_bytes(std::span(sample)));
      digest.add(sample);
    }
  }
  return digest.text();
}

bool Checkpoint::tensors_equal(const TensorInfo& first, const TensorInfo& second) const {
  if (first.dtype != second.dtype || first.shape != second.shape) return false;
  const bool exact = is_local();
  const uint64_t read_bytes = exact ? 256 * kKiB : 4 * kKiB;
  const uint64_t stride = exact ? read_bytes : std::max(read_bytes, ceil_div(first.bytes, 3));
  const auto read = [&](const TensorInfo& tensor, uint64_t offset) {
    return source_->read(shards_[tensor.shard].name, tensor.offset + offset,
                         std::min(read_bytes, tensor.bytes - offset));
  };
  for (uint64_t offset = 0; offset < first.bytes; offset += stride) {
    if (read(first, offset) != read(second, offset)) return false;
  }
  return true;
}

std::string Checkpoint::read(const TensorInfo& tensor) const {
  return source_->read(shards_[tensor.shard].name, tensor.offset, tensor.bytes);
}

std::optional<Json> Checkpoint::read_json(const std::string& file) const {
  const std::optional<fs::path> path = source_->fetch(file, limits::kConfigBytes);
  return path ? std::optional(Json::read(*path, limits::kConfigBytes)) : std::nullopt;
}

bool Checkpoint::is_local() const {
  return std::ranges::all_of(
      shards_, [&](const Shard& shard) { return fs::exists(source_->folder() / shard.name); });
}

std::vector<File> Checkpoint::fetch() const {
  std::vector<File> files;
  for (const Shard& shard : shards_) {
    const std::optional<fs::path> path = source_->fetch(shard.name);
    if (!path) fail<IoError>("{} has disappeared", display_path(shard.name));
    const File& file = files.emplace_back(File::open_to_read(*path));
    std::string header(shard.header_bytes, '\0');
    file.read_at(0, std::as_writable_bytes(std::span(header)));
    if (file.size() != shard.bytes || hash_of(header) != shard.header_hash) {
      fail<IoError>("{} has changed since its header was read; try again",
                    display_path(shard.name));
    }
  }
  std::vector<int64_t>& times = first_fetch_->modification_times;
  std::call_once(first_fetch_->once, [&] {
    for (const File& file : files) times.push_back(file.modification_time());
  });
  for (size_t shard = 0; shard < files.size(); ++shard) {
    if (files[shard].modification_time() == times[shard]) continue;
    fail<IoError>("{} was modified while in use; start again to read the new file",
                  display_path(shards_[shard].name));
  }
  return files;
}

}  // namespace shardfit
