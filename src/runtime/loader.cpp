#include "runtime/loader.h"

#include <algorithm>
#include <optional>
#include <utility>

#include "base/thread_pool.h"
#include "checkpoint/weight_reader.h"
#include "encoding/quantize.h"
#include "plan/staging.h"

namespace shardfit {
namespace {

/// A weight on its way. Tied ones may go to several places.
struct Delivery {
  ParameterId id = 0;
  std::vector<std::pair<Device*, Region>> targets;
  std::optional<WeightReader> reader;
  float largest = 0;  ///< Magnitude, for the schemes that need it.
};

/// What one worker has in hand.
struct Piece {
  std::shared_ptr<Delivery> delivery;
  Range rows;
  bool measures = false;  ///< It only looks for `largest`.
  float largest = 0;
  std::vector<std::byte> source;
  std::vector<std::byte> packed;
};

/// Works in rounds: every worker fills a piece, then the caller's thread sends them on.
class Loader {
 public:
  Loader(const Description& model, int threads, WeightFiles& files, const Reporter& reporter)
      : model_(model),
        files_(files),
        reporter_(reporter),
        staging_(model, threads),
        pieces_(staging_.workers),
        pool_(std::max(staging_.workers, 1)) {}

  void run(std::vector<Delivery> deliveries) {
    for (const Delivery& delivery : deliveries) {
      progress_.total += model_.parameters[delivery.id].matrix.bytes(Plane::codes);
    }
    for (Delivery& delivery : deliveries) {
      if (is_staged(model_.parameters[delivery.id])) {
        stage(std::make_shared<Delivery>(std::move(delivery)));
      } else {
        read_directly(delivery);
        advance(model_.parameters[delivery.id].matrix.bytes());
      }
    }
    finish_round();
  }

 private:
  void advance(uint64_t bytes) {
    progress_.done += bytes;
    reporter_.progress(progress_);
  }

  void read_directly(const Delivery& delivery) {
    const Matrix& matrix = model_.parameters[delivery.id].matrix;
    for (const auto& [device, region] : delivery.targets) {
      for (const Plane plane : kPlanes) {
        if (matrix.bytes(plane) == 0) continue;
        const StoredRange from = files_.find(delivery.id, plane);
        device->read(files_.files()[from.shard], from.offset,
                     region.part(matrix.offset(plane), from.bytes));
      }
      device->record(Queue::copy).wait();
    }
  }

  void stage(const std::shared_ptr<Delivery>& delivery) {
    const Parameter& parameter = model_.parameters[delivery->id];
    delivery->reader.emplace(parameter.source, files_.files(), reporter_);
    const auto queue_pieces = [&](bool measures) {
      const int64_t rows = parameter.matrix.rows;
      for (int64_t first = 0, step = staged_rows(parameter); first < rows; first += step) {
        Piece& piece = pieces_[queued_++];
        piece.delivery = delivery;
        piece.rows = {first, std::min(first + step, rows)};
        piece.measures = measures;
        if (queued_ == pieces_.size()) finish_round();
      }
    };
    if (parameter.scheme && parameter.matrix.scaling.divided) {
      queue_pieces(true);
      finish_round();
    }
    queue_pieces(false);
  }

  void finish_round() {
    const std::span<Piece> round = std::span(pieces_).first(std::exchange(queued_, 0));
    pool_.run([&](const ThreadPool::Worker& worker) {
      if (worker.index() < std::ssize(round)) fill(round[worker.index()]);
    });
    for (Piece& piece : round) {
      send(piece);
      piece.delivery.reset();
    }
  }

  void fill(Piece& piece) const {
    const Parameter& parameter = model_.parameters[piece.delivery->id];
    const WeightReader& reader = *piece.delivery->reader;
    piece.packed.resize(staging_.packed_bytes);
    if (parameter.is_direct()) return reader.check(piece.rows, piece.packed.data());
    if (!parameter.scheme) return reader.read(piece.rows, piece.packed.data());

    piece.source.resize(staging_.source_bytes);
    reader.read(piece.rows, piece.source.data());
    const PlainRows rows{parameter.source.matrix.slice(piece.rows), piece.source.data(),
                         parameter.source.name};
    if (piece.measures) {
      piece.largest = largest_magnitude(rows);
      return;
    }
    ThreadPool alone(1);
    quantize(*parameter.scheme, rows, piece.packed.data(), alone, piece.delivery->largest);
  }

  void send(const Piece& piece) {
    Delivery& delivery = *piece.delivery;
    const Parameter& parameter = model_.parameters[delivery.id];
    const Matrix& matrix = parameter.matrix;
    if (piece.measures) {
      delivery.largest = std::max(delivery.largest, piece.largest);
      return;
    }
    if (!parameter.is_direct()) {
      upload(piece, matrix);
    } else if (piece.rows.end == matrix.rows) {
      read_directly(delivery);
    }
    advance(matrix.extent(Plane::codes, piece.rows).size());
  }

  void upload(const Piece& piece, const Matrix& matrix) {
    const Delivery& delivery = *piece.delivery;
    const Matrix part = matrix.slice(piece.rows);
    for (const Plane plane : kPlanes) {
      if (part.bytes(plane) == 0) continue;
      const auto bytes = std::span(piece.packed).subspan(part.offset(plane), part.bytes(plane));
      const uint64_t offset = matrix.offset(plane) + matrix.extent(plane, piece.rows).begin;
      if (files_.is_spilled(delivery.id)) files_.spill(delivery.id, offset, bytes);
      for (const auto& [device, region] : delivery.targets) {
        device->upload(bytes, region.part(offset, bytes.size()));
        device->record(Queue::compute).wait();
      }
    }
  }

  const Description& model_;
  WeightFiles& files_;
  const Reporter& reporter_;
  Staging staging_;
  std::vector<Piece> pieces_;
  size_t queued_ = 0;
  ThreadPool pool_;
  Progress progress_{"Loading"};
};

}  // namespace

void load_weights(const Description& model, int threads, WeightFiles& files,
                  std::span<const std::unique_ptr<Device>> devices, std::span<const Arena> arenas,
                  const Reporter& reporter) {
  std::vector<Delivery> deliveries;
  for (ParameterId id = 0; id < std::ssize(model.parameters); ++id) {
    Delivery delivery{id};
    for (size_t i = 0; i < arenas.size(); ++i) {
      const auto found = arenas[i].weights.find(id);
      if (found != arenas[i].weights.end()) {
        delivery.targets.emplace_back(devices[i].get(), found->second);
      }
    }
    if (delivery.targets.empty() && !is_staged(model.parameters[id])) continue;
    deliveries.push_back(std::move(delivery));
  }
  Loader(model, threads, files, reporter).run(std::move(deliveries));
}

void check_plain_weights(const Description& model, const WeightFiles& files) {
  std::vector<std::byte> row;
  for (const Parameter& parameter : model.parameters) {
    if (is_staged(parameter)) continue;
    const WeightReader reader(parameter.source, files.files());
    row.resize(parameter.matrix.row_bytes());
    for (int64_t i = 0; i < parameter.matrix.rows; ++i) {
      reader.read({i, i + 1}, row.data());
      largest_magnitude({parameter.matrix.slice({i, i + 1}), row.data(), parameter.source.name});
    }
  }
}

}  // namespace shardfit
