#include "runtime/loader.h"

#include <algorithm>
#include <optional>
#include <set>
#include <utility>

#include "checkpoint/formats/weight_reader.h"
#include "quant/quantize.h"

namespace shardfit {

/// One weight to load, or one expert's part of it. A tied weight may have several targets.
struct Loader::Delivery {
  ParameterId id = 0;
  int64_t expert = 0;
  std::vector<std::pair<Device*, Region>> targets;
  std::optional<WeightReader> reader;
  float largest = 0;  ///< Largest magnitude, for schemes with a global scale.
};

/// The rows that one worker converts in a round.
struct Loader::Piece {
  std::shared_ptr<Delivery> delivery;
  Range rows;             ///< Rows of the unsharded weight.
  bool measures = false;  ///< The worker only computes `absmax`.
  float largest = 0;
  std::vector<std::byte> source;
  std::vector<std::byte> packed;
  std::vector<std::byte> trimmed;

  /// Returns the block's rows within this rank's shard of the parameter.
  Range kept(const Parameter& parameter) const {
    const Range held = parameter.local_slice().rows;
    return rows.intersect(held).shifted(-held.begin);
  }
};

Loader::Loader(const Graph& model, int threads, WeightFiles& files, Reporter reporter)
    : model_(model),
      files_(files),
      reporter_(std::move(reporter)),
      staging_(model, threads),
      pieces_(staging_.workers),
      pool_(std::max(staging_.workers, 1)) {}

Loader::~Loader() = default;

void Loader::load(std::span<const std::unique_ptr<Device>> devices, std::span<const Arena> arenas) {
  std::set<ParameterId> of_experts;
  for (const PlacementUnit& unit : model_.units) {
    if (!unit.is_experts()) continue;
    const std::vector<ParameterId>& ids = unit.nodes.front().parameters;
    of_experts.insert(ids.begin(), ids.end());
  }
  std::vector<Delivery> wanted;
  for (ParameterId id = 0; id < std::ssize(model_.parameters); ++id) {
    Delivery delivery{id};
    for (size_t i = 0; i < arenas.size(); ++i) {
      const auto found = arenas[i].weights.find(id);
      if (found != arenas[i].weights.end()) {
        delivery.targets.emplace_back(devices[i].get(), found->second);
      }
    }
    const Parameter& parameter = model_.parameters[id];
    if (delivery.targets.empty() && (!is_staged(parameter) || of_experts.contains(id))) continue;
    progress_.total += parameter.count() * parameter.matrix.bytes(Plane::codes);
    wanted.push_back(std::move(delivery));
  }
  for (const Delivery& delivery : wanted) {
    for (int64_t expert = 0; expert < model_.parameters[delivery.id].count(); ++expert) {
      deliver({delivery.id, expert, delivery.targets});
    }
  }
  finish_round();
  progress_.total = 0;
}

void Loader::prepare_expert(std::span<const ParameterId> parameters, int64_t expert) {
  queued_ = 0;  // An earlier error may have left blocks queued.
  for (const ParameterId id : parameters) deliver({id, expert});
  finish_round();
}

void Loader::deliver(Delivery delivery) {
  if (is_staged(model_.parameters[delivery.id])) {
    return stage(std::make_shared<Delivery>(std::move(delivery)));
  }
  read_directly(delivery);
  advance(model_.parameters[delivery.id].matrix.bytes());
}

void Loader::advance(uint64_t bytes) {
  if (progress_.total == 0) return;
  progress_.done += bytes;
  reporter_.progress(progress_);
}

void Loader::read_directly(const Delivery& delivery) {
  for (const auto& [device, region] : delivery.targets) {
    files_.read(*device, delivery.id, delivery.expert, region);
    device->record(Queue::copy).wait();
  }
}

void Loader::stage(const std::shared_ptr<Delivery>& delivery) {
  const Parameter& parameter = model_.parameters[delivery->id];
  const ReadExtent cover(parameter);
  const StoredWeight& source = parameter.source(delivery->expert);
  delivery->reader.emplace(source, files_.files(), reporter_, cover.columns);
  const auto queue_pieces = [&](Range rows, bool measures) {
    for (int64_t first = rows.begin, step = staged_rows(parameter); first < rows.end;
         first += step) {
      Piece& piece = pieces_[queued_++];
      piece.delivery = delivery;
      piece.rows = {first, std::min(first + step, rows.end)};
      piece.measures = measures;
      if (queued_ == pieces_.size()) finish_round();
    }
  };
  if (parameter.scheme && parameter.matrix.scaling.has_global_scale) {
    queue_pieces({0, source.matrix.rows}, true);
    finish_round();
  }
  queue_pieces(cover.rows, false);
}

void Loader::finish_round() {
  const std::span<Piece> round = std::span(pieces_).first(std::exchange(queued_, 0));
  pool_.run([&](const ThreadPool::Worker& worker) {
    if (worker.index() < std::ssize(round)) fill(round[worker.index()]);
  });
  for (Piece& piece : round) {
    send(piece);
    piece.delivery.reset();
  }
}

void Loader::fill(Piece& piece) const {
  const Parameter& parameter = model_.parameters[piece.delivery->id];
  const WeightReader& reader = *piece.delivery->reader;
  piece.packed.resize(staging_.packed_bytes);
  if (parameter.is_directly_readable()) return reader.check(piece.rows, piece.packed.data());

  const ReadExtent cover(parameter);
  if (parameter.scheme) {
    piece.source.resize(staging_.source_bytes);
    reader.read(piece.rows, piece.source.data());
    const StoredWeight& source = parameter.source(piece.delivery->expert);
    const FloatRows rows{source.matrix.slice(piece.rows).slice_columns(cover.columns),
                         piece.source.data(), source.name};
    if (piece.measures) {
      piece.largest = largest_magnitude(rows);
      return;
    }
    ThreadPool alone(1);
    quantize(*parameter.scheme, rows, piece.packed.data(), alone, piece.delivery->largest);
  } else {
    reader.read(piece.rows, piece.packed.data());
  }
  if (!cover.is_wider) return;

  const ShardSlice part = parameter.local_slice();
  piece.trimmed.resize(staging_.trimmed_bytes);
  copy_tile(part.full.slice(piece.rows).slice_columns(cover.columns), piece.packed.data(),
            piece.rows.intersect(part.rows).shifted(-piece.rows.begin),
            part.columns.shifted(-cover.columns.begin), piece.trimmed.data());
}

void Loader::send(const Piece& piece) {
  Delivery& delivery = *piece.delivery;
  const Parameter& parameter = model_.parameters[delivery.id];
  const Matrix& matrix = parameter.matrix;
  if (piece.measures) {
    delivery.largest = std::max(delivery.largest, piece.largest);
    return;
  }
  const Range rows = piece.kept(parameter);
  if (!parameter.is_directly_readable()) {
    upload(delivery, rows, ReadExtent(parameter).is_wider ? piece.trimmed : piece.packed);
  } else if (rows.end == matrix.rows) {
    read_directly(delivery);
  }
  advance(matrix.extent(Plane::codes, rows).size());
}

void Loader::upload(const Delivery& delivery, Range rows, std::span<const std::byte> packed) {
  const Matrix& matrix = model_.parameters[delivery.id].matrix;
  const Matrix part = matrix.slice(rows);
  for (const Plane plane : kPlanes) {
    if (part.bytes(plane) == 0) continue;
    const auto bytes = packed.subspan(part.offset(plane), part.bytes(plane));
    const uint64_t offset = delivery.expert * stride_of(model_.parameters[delivery.id]) +
                            matrix.offset(plane) + matrix.extent(plane, rows).begin;
    if (files_.is_spilled(delivery.id)) files_.spill(delivery.id, offset, bytes);
    for (const auto& [device, region] : delivery.targets) {
      device->upload(bytes, region.part(offset, bytes.size()));
      device->record(Queue::compute).wait();
    }
  }
}

void check_plain_weights(const Graph& model, const WeightFiles& files) {
  std::vector<std::byte> piece;
  for (const Parameter& parameter : model.parameters) {
    if (parameter.requires_grad) continue;
    const int64_t step = staged_rows(parameter);
    for (const StoredWeight& source : *parameter.sources) {
      if (is_quantized(source.matrix.encoding)) break;
      const WeightReader reader(source, files.files());
      piece.resize(step * source.matrix.row_bytes());
      for (int64_t first = 0; first < source.matrix.rows; first += step) {
        const Range rows{first, std::min(first + step, source.matrix.rows)};
        reader.read(rows, piece.data());
        largest_magnitude({source.matrix.slice(rows), piece.data(), source.name});
      }
    }
  }
}

}  // namespace shardfit
