#include "runtime/weight_loader.h"

#include <algorithm>
#include <optional>
#include <set>
#include <utility>

#include "checkpoint/formats/weight_reader.h"
#include "quant/quantize.h"

namespace shardfit {

/// One weight to load, or one expert's part of it. A tied weight may have several targets.
struct WeightLoader::LoadJob {
  ParameterId id = 0;
  int64_t expert = 0;
  std::vector<std::pair<Device*, Region>> targets;
  bool spills = false;
  std::optional<WeightReader> reader;
  float absmax = 0;  ///< Largest magnitude, for schemes with a global scale.
};

/// The rows that one worker converts in a round.
struct WeightLoader::RowBlock {
  std::shared_ptr<LoadJob> job;
  Range rows;                ///< Rows of the unsharded weight.
  bool absmax_only = false;  ///< The worker only computes `absmax`.
  float absmax = 0;
  std::vector<std::byte> source;
  std::vector<std::byte> packed;
  std::vector<std::byte> trimmed;

  /// Returns the block's rows within this rank's shard of the parameter.
  Range local_rows(const Parameter& parameter) const {
    const Range held = parameter.local_slice().rows;
    return rows.intersect(held).shifted(-held.begin);
  }
};

WeightLoader::WeightLoader(const Graph& model, int threads, WeightStore& store, Reporter reporter)
    : model_(model),
      store_(store),
      reporter_(std::move(reporter)),
      staging_(model, threads),
      blocks_(staging_.workers),
      pool_(std::max(staging_.workers, 1)) {}

WeightLoader::~WeightLoader() = default;

void WeightLoader::load(DeviceSet& devices) {
  std::set<ParameterId> expert_parameters;
  for (const PlacementUnit& unit : model_.units) {
    if (!unit.is_experts()) continue;
    const std::vector<ParameterId>& ids = unit.nodes.front().parameters;
    expert_parameters.insert(ids.begin(), ids.end());
  }
  std::vector<LoadJob> jobs;
  for (ParameterId id = 0; id < std::ssize(model_.parameters); ++id) {
    LoadJob job{.id = id, .spills = store_.is_spilled(id)};
    for (const int device : devices.used()) {
      const std::map<ParameterId, Region>& weights = devices.arena(device).weights;
      if (weights.contains(id)) job.targets.emplace_back(&devices[device], weights.at(id));
    }
    const Parameter& parameter = model_.parameters[id];
    const bool needs_loading = is_staged(parameter) || job.spills;
    if (job.targets.empty() && (!needs_loading || expert_parameters.contains(id))) continue;
    jobs.push_back(std::move(job));
  }
  load_all(jobs);
}

void WeightLoader::load_substitutes(DeviceSet& devices) {
  std::vector<LoadJob> jobs;
  for (const int device : devices.used()) {
    for (const auto& [id, region] : devices.arena(device).substitutes)
      jobs.push_back({.id = id, .targets = {{&devices[device], region}}});
  }
  progress_.task = "Making 4-bit copies";
  load_all(jobs);
}

void WeightLoader::load_all(std::span<const LoadJob> jobs) {
  for (const LoadJob& job : jobs) {
    const Parameter& parameter = model_.parameters[job.id];
    progress_.total += parameter.count() * parameter.matrix.bytes(Plane::codes);
  }
  for (const LoadJob& job : jobs) {
    for (int64_t expert = 0; expert < model_.parameters[job.id].count(); ++expert)
      load_weight({job.id, expert, job.targets, job.spills});
  }
  finish_round();
  progress_.total = 0;
}

void WeightLoader::prepare_expert(std::span<const ParameterId> parameters, int64_t expert) {
  queued_ = 0;  // An earlier error may have left blocks queued.
  for (const ParameterId id : parameters) load_weight({id, expert, {}, store_.is_spilled(id)});
  finish_round();
}

void WeightLoader::load_weight(LoadJob job) {
  const Parameter& parameter = model_.parameters[job.id];
  if (is_staged(parameter)) return load_in_blocks(std::make_shared<LoadJob>(std::move(job)));
  parameter.override_bytes
      ? upload(job, {0, parameter.matrix.rows}, parameter.override_bytes(job.expert))
      : read_directly(job);
  report_progress(parameter.matrix.bytes());
}

void WeightLoader::report_progress(uint64_t bytes) {
  if (progress_.total == 0) return;
  progress_.done += bytes;
  reporter_.progress(progress_);
}

void WeightLoader::read_directly(const LoadJob& job) {
  const Parameter& parameter = model_.parameters[job.id];
  for (const auto& [device, region] : job.targets) {
    for (const Plane plane : kPlanes) {
      if (parameter.matrix.bytes(plane) == 0) continue;
      const StoredRange from = store_.find(job.id, plane, job.expert);
      const uint64_t offset = job.expert * stride_of(parameter) + parameter.matrix.offset(plane);
      device->read(store_.files()[from.shard], from.offset, region.part(offset, from.bytes));
    }
    device->record(Queue::copy).wait();
  }
}

void WeightLoader::load_in_blocks(const std::shared_ptr<LoadJob>& job) {
  const Parameter& parameter = model_.parameters[job->id];
  const ReadExtent cover(parameter);
  const StoredWeight& source = parameter.source(job->expert);
  job->reader.emplace(source, store_.files(), reporter_, cover.columns);
  const auto queue_blocks = [&](Range rows, bool absmax_only) {
    for (int64_t first = rows.begin, block_rows = staged_rows(parameter); first < rows.end;
         first += block_rows) {
      RowBlock& block = blocks_[queued_++];
      block.job = job;
      block.rows = {first, std::min(first + block_rows, rows.end)};
      block.absmax_only = absmax_only;
      if (queued_ == blocks_.size()) finish_round();
    }
  };
  if (parameter.scheme && parameter.matrix.scaling.has_global_scale) {
    queue_blocks({0, source.matrix.rows}, true);
    finish_round();
  }
  queue_blocks(cover.rows, false);
}

void WeightLoader::finish_round() {
  const std::span<RowBlock> round = std::span(blocks_).first(std::exchange(queued_, 0));
  pool_.run([&](const ThreadPool::Worker& worker) {
    if (worker.index() < std::ssize(round)) convert(round[worker.index()]);
  });
  for (RowBlock& block : round) {
    store_block(block);
    block.job.reset();
  }
}

void WeightLoader::convert(RowBlock& block) const {
  const Parameter& parameter = model_.parameters[block.job->id];
  const WeightReader& reader = *block.job->reader;
  block.packed.resize(staging_.packed_bytes);
  if (parameter.is_directly_readable()) return reader.check(block.rows, block.packed.data());

  const ReadExtent cover(parameter);
  if (parameter.scheme) {
    block.source.resize(staging_.source_bytes);
    reader.read(block.rows, block.source.data());
    const StoredWeight& source = parameter.source(block.job->expert);
    const FloatRows rows{source.matrix.slice(block.rows).slice_columns(cover.columns),
                         block.source.data(), source.name};
    if (block.absmax_only) {
      block.absmax = largest_magnitude(rows);
      return;
    }
    ThreadPool serial_pool(1);
    quantize(*parameter.scheme, rows, block.packed.data(), serial_pool, block.job->absmax);
  } else {
    reader.read(block.rows, block.packed.data());
  }
  if (!cover.is_wider) return;

  const ShardSlice part = parameter.local_slice();
  block.trimmed.resize(staging_.trimmed_bytes);
  copy_tile(part.full.slice(block.rows).slice_columns(cover.columns), block.packed.data(),
            block.rows.intersect(part.rows).shifted(-block.rows.begin),
            part.columns.shifted(-cover.columns.begin), block.trimmed.data());
}

void WeightLoader::store_block(const RowBlock& block) {
  LoadJob& job = *block.job;
  const Parameter& parameter = model_.parameters[job.id];
  const Matrix& matrix = parameter.matrix;
  if (block.absmax_only) {
    job.absmax = std::max(job.absmax, block.absmax);
    return;
  }
  const Range rows = block.local_rows(parameter);
  if (!parameter.is_directly_readable()) {
    upload(job, rows, ReadExtent(parameter).is_wider ? block.trimmed : block.packed);
  } else if (rows.end == matrix.rows) {
    read_directly(job);
  }
  report_progress(matrix.extent(Plane::codes, rows).size());
}

void WeightLoader::upload(const LoadJob& job, Range rows, std::span<const std::byte> packed) {
  const Matrix& matrix = model_.parameters[job.id].matrix;
  const Matrix part = matrix.slice(rows);
  for (const Plane plane : kPlanes) {
    if (part.bytes(plane) == 0) continue;
    const auto bytes = packed.subspan(part.offset(plane), part.bytes(plane));
    const uint64_t offset = job.expert * stride_of(model_.parameters[job.id]) +
                            matrix.offset(plane) + matrix.extent(plane, rows).begin;
    if (job.spills) store_.spill(job.id, offset, bytes);
    for (const auto& [device, region] : job.targets) {
      device->upload(bytes, region.part(offset, bytes.size()));
      device->record(Queue::compute).wait();
    }
  }
}

void check_unquantized_weights(const Graph& model, std::span<const File> files) {
  std::vector<std::byte> block;
  for (const Parameter& parameter : model.parameters) {
    if (parameter.requires_grad) continue;
    const int64_t block_rows = staged_rows(parameter);
    for (const StoredWeight& source : *parameter.sources) {
      if (is_quantized(source.matrix.encoding)) break;
      const WeightReader reader(source, files);
      block.resize(block_rows * source.matrix.row_bytes());
      for (int64_t first = 0; first < source.matrix.rows; first += block_rows) {
        const Range rows{first, std::min(first + block_rows, source.matrix.rows)};
        reader.read(rows, block.data());
        largest_magnitude({source.matrix.slice(rows), block.data(), source.name});
      }
    }
  }
}

}  // namespace shardfit
