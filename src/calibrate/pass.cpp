#include "calibrate/pass.h"

#include <fcntl.h>

#include <array>
#include <utility>

#include "base/error.h"
#include "base/strings.h"
#include "hub/checksum.h"

#include "model/graph/dataflow.h"

namespace shardfit {
namespace {

constexpr int64_t kFormatVersion = 1;
/// Release 0.1.0 did not write this key. It tokenized some data sets differently.
constexpr const char* kTokensVersionKey = "tokens_version";

/// Calls `transfer(rank, first, rows)` for each chunk of tokens, in sample order. `first` is the
/// chunk's token offset in that rank's store.
template <typename Move>
void for_each_parcel(const Samples& samples, int ranks, int64_t width, const Move& move) {
  constexpr uint64_t kTokensAtOnce = 16;
  std::vector<float> rows(kTokensAtOnce * width);
  std::vector<int64_t> filled(ranks);
  for (size_t index = 0; index < samples.size(); ++index) {
    const auto rank = static_cast<int>(index % ranks);
    for_each_fragment(samples[index].size(), kTokensAtOnce,
                      [&](uint64_t /*first*/, uint64_t count) {
                        move(rank, filled[rank], std::span(rows).first(count * width));
                        filled[rank] += static_cast<int64_t>(count);
                      });
  }
}

void save_hidden(const Spool& hidden, const Samples& samples, Transport& ranks, File* file) {
  for_each_parcel(samples, ranks.size(), hidden.width(),
                  [&](int rank, int64_t first, std::span<float> rows) {
                    if (rank == ranks.rank()) hidden.read(first, rows);
                    if (rank == ranks.rank() && rank != 0) ranks.send(0, std::as_bytes(rows));
                    if (file == nullptr) return;
                    if (rank != 0) ranks.receive(rank, std::as_writable_bytes(rows));
                    file->write({reinterpret_cast<const char*>(rows.data()), rows.size_bytes()});
                  });
}

void load_hidden(Spool& hidden, const Samples& samples, Transport& ranks, const File* file,
                 uint64_t& offset) {
  for_each_parcel(samples, ranks.size(), hidden.width(),
                  [&](int rank, int64_t first, std::span<float> rows) {
                    if (file != nullptr) {
                      file->read_at(std::exchange(offset, offset + rows.size_bytes()),
                                    std::as_writable_bytes(rows));
                      if (rank != 0) ranks.send(rank, std::as_bytes(rows));
                    }
                    if (rank != ranks.rank()) return;
                    if (rank != 0) ranks.receive(0, std::as_writable_bytes(rows));
                    hidden.write(first, rows);
                  });
}

}  // namespace

Json PassState::to_json() const {
  Json::Array written;
  for (const auto& [index, sum] : done)
    written.emplace_back(
        Json::Array{index, sum.squared_error, sum.squared_weights, digests.at(index)});
  Json::Array fallen;
  for (const Fallback& fallback : fallbacks)
    fallen.emplace_back(Json::Array{fallback.name, fallback.reason});
  return Json::Object{{"format_version", kFormatVersion},
                      {kTokensVersionKey, 2},
                      {"identity", identity},
                      {"blocks", blocks},
                      {"hidden_digest", hidden_digest},
                      {"written", std::move(written)},
                      {"fallbacks", std::move(fallen)},
                      {"fitted", fitted}};
}

std::optional<PassState> PassState::saved_in(const OutputFolder& folder,
                                             const Json::Object& identity) {
  const fs::path path = folder.work_directory() / OutputFolder::kStateFile;
  if (!fs::exists(path)) return std::nullopt;
  const Json document = Json::read(path, limits::kIndexBytes);
  const JsonField root(document, printable(path.string()));
  if (root["format_version"].integer(1, INT64_MAX) > kFormatVersion) {
    root["format_version"].reject("is newer than this program reads");
  }
  bool has_other_tokens = false;
  for (const auto& [difference, value] : identity) {
    if (root["identity"][difference].json() == value) continue;
    has_other_tokens = difference == kSamplesKey && !root[kTokensVersionKey].given();
    if (has_other_tokens) continue;
    fail(
        "--resume: the saved run had {}. Its state is kept; give what it had, or replace --resume "
        "by --overwrite",
        difference);
  }
  const auto item = [](const JsonField& list, size_t index) {
    if (list.items().size() <= index) list.reject("is too short");
    return list.items()[index];
  };
  PassState state{identity, root["blocks"].integer(1, limits::kLayers)};
  for (const JsonField& entry : root["written"].items()) {
    const size_t index = item(entry, 0).integer(0, limits::kTensors);
    state.digests[index] = item(entry, 3).string();
    state.done[index] = {item(entry, 1).number(), item(entry, 2).number()};
  }
  for (const JsonField& entry : root["fallbacks"].items()) {
    state.fallbacks.push_back({item(entry, 0).string(), item(entry, 1).string()});
  }
  state.hidden_digest = root["hidden_digest"].string();
  if (root["fitted"].given()) state.fitted = root["fitted"].json();
  state.has_other_tokens = has_other_tokens;
  return state;
}

fs::path Pass::hidden_path(int64_t blocks) const {
  return folder->work_directory() / fmt::format("after-{}-blocks.f32", blocks);
}

void Pass::check_files(const PassState& state, const File& hidden) const {
  const auto is_whole = [&](const auto& entry) {
    return entry.first < selection.conversions.size() &&
           writer->digest(entry.first) == entry.second;
  };
  if (std::ranges::all_of(state.digests, is_whole) &&
      hub::sha256_of(hidden, 0, hidden.size()) == state.hidden_digest)
    return;
  fail("--resume: the files in {} are damaged; replace --resume by --overwrite to start again",
       printable(folder->path().string()));
}

void Pass::save(PassState& state, File& hidden) const {
  for (const auto& [index, distortion] : state.done) {
    if (!state.digests.contains(index)) state.digests[index] = writer->digest(index);
  }
  state.hidden_digest = hub::sha256_of(hidden, 0, hidden.size());
  hidden.sync();
  writer->files().sync();
  folder->save_state(state.to_json().dump());
  fs::remove(hidden_path(state.blocks - 1));
}

void Pass::run(PassState& state) const {
  Transport& ranks = crew.ranks;
  const auto legs = schedule_legs(settings.model, selection, settings.smoothing);
  const Samples own = share_of(samples, ranks.rank(), ranks.size());
  BlockWeights weights(settings.model, selection, shards);
  Calibrator calibrator(settings, own, weights, crew);

  std::array<int64_t, 2> start = {state.blocks, folder != nullptr ? 1 : 0};
  ranks.broadcast(std::as_writable_bytes(std::span(start)));
  state.blocks = check_in_range("the saved count of blocks", start[0], 0, std::ssize(legs));
  Spools spools = state.blocks == 0 ? calibrator.embed() : Spools();
  if (state.blocks > 0) {
    std::optional<File> file;
    if (folder != nullptr) check_files(state, file.emplace(hidden_path(state.blocks), O_RDONLY));
    const Graph& model = settings.model;
    const std::vector<ActivationId> carried =
        live_in_activations(model)[layer_starts(model)[state.blocks]];
    uint64_t offset = 0;
    for (const ActivationId value : carried) {
      Spool& spool =
          spools.emplace(value, calibrator.new_spool(model.activations[value].width)).first->second;
      load_hidden(spool, samples, ranks, file ? &*file : nullptr, offset);
    }
  }

  const auto tokens = static_cast<uint64_t>(count_tokens(samples));
  while (state.blocks < std::ssize(legs)) {
    const std::vector<Leg>& block = legs[state.blocks];
    uint64_t legs_done = 0;
    const auto show_progress = [&] {
      reporter.progress({"Calibrating", state.blocks * tokens + legs_done++ * tokens / block.size(),
                         legs.size() * tokens, Progress::Unit::tokens});
    };
    show_progress();
    calibrator.compress(block, spools, state.fallbacks, show_progress);
    weights.flush(writer, state.done);
    ++state.blocks;
    if (start[1] == 0) continue;

    std::optional<File> file;
    if (folder != nullptr) file.emplace(hidden_path(state.blocks), O_RDWR | O_CREAT | O_TRUNC);
    for (const auto& [value, spool] : spools)
      save_hidden(spool, samples, ranks, file ? &*file : nullptr);
    if (file) save(state, *file);
  }
}

}  // namespace shardfit
