#include "compress/calibration/pass.h"

#include <fcntl.h>

#include <array>
#include <utility>

#include "base/error.h"
#include "base/strings.h"
#include "hub/checksum.h"
#include "model/graph/dataflow.h"

namespace shardfit {
namespace {

/// Calls `transfer(rank, first, rows)` for each chunk of tokens, in sample order. `first` is the
/// chunk's token offset in that rank's store.
template <typename Transfer>
void for_each_token_chunk(const Samples& samples, int ranks, int64_t width,
                          const Transfer& transfer) {
  constexpr uint64_t kChunkTokens = 16;
  std::vector<float> rows(kChunkTokens * width);
  std::vector<int64_t> filled(ranks);
  for (size_t index = 0; index < samples.size(); ++index) {
    const auto rank = static_cast<int>(index % ranks);
    for_each_fragment(samples[index].size(), kChunkTokens, [&](uint64_t /*first*/, uint64_t count) {
      transfer(rank, filled[rank], std::span(rows).first(count * width));
      filled[rank] += static_cast<int64_t>(count);
    });
  }
}

void save_hidden(const ActivationStore& hidden, const Samples& samples, Transport& ranks,
                 File* file) {
  for_each_token_chunk(
      samples, ranks.size(), hidden.width(), [&](int rank, int64_t first, std::span<float> rows) {
        if (rank == ranks.rank()) hidden.read(first, rows);
        if (rank == ranks.rank() && rank != 0) ranks.send(0, std::as_bytes(rows));
        if (file == nullptr) return;
        if (rank != 0) ranks.receive(rank, std::as_writable_bytes(rows));
        file->write({reinterpret_cast<const char*>(rows.data()), rows.size_bytes()});
      });
}

void load_hidden(ActivationStore& hidden, const Samples& samples, Transport& ranks,
                 const File* file, uint64_t& offset) {
  for_each_token_chunk(samples, ranks.size(), hidden.width(),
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

Json CalibrationState::to_json() const {
  Json::Array written;
  for (const auto& [index, sum] : done)
    written.emplace_back(
        Json::Array{index, sum.squared_error, sum.squared_weights, digests.at(index)});
  Json::Array fallback_list;
  for (const Fallback& fallback : fallbacks)
    fallback_list.emplace_back(Json::Array{fallback.name, fallback.reason});
  return ResumeState::document(identity, {{"blocks", finished_blocks},
                                          {"hidden_digest", hidden_digest},
                                          {"written", std::move(written)},
                                          {"fallbacks", std::move(fallback_list)},
                                          {"fitted", fit_choices},
                                          {"generation", generation}});
}

std::optional<CalibrationState> CalibrationState::load(const OutputFolder& folder) const {
  const fs::path path = folder.work_directory() / OutputFolder::kStateFile;
  if (!fs::exists(path)) return std::nullopt;
  const ResumeState saved(path);
  ResumeState::Identity compared = identity;
  for (ResumeState::Field& field : compared) {
    // Calibration in the first release ignored `--activations`.
    if (saved.is_from_first_release() &&
        field.value == with_float_activations(saved.saved_value(field)))
      field.value = saved.saved_value(field);
  }
  const bool samples_may_change =
      saved.is_from_first_release() ||
      (!generation.is_null() && saved["generation"].json() == generation);
  const bool has_other_samples =
      samples_may_change && std::erase_if(compared, [&](const ResumeState::Field& field) {
                              return field.key == kSamplesKey &&
                                     saved.saved_value(field) != field.value;
                            }) > 0;
  saved.check(compared);
  const auto item = [](const JsonField& list, size_t index) {
    if (list.items().size() <= index) list.reject("is too short");
    return list.items()[index];
  };
  CalibrationState state{identity, generation, saved["blocks"].integer(1, limits::kLayers)};
  for (const JsonField& entry : saved["written"].items()) {
    const size_t index = item(entry, 0).integer(0, limits::kTensors);
    state.digests[index] = item(entry, 3).string();
    state.done[index] = {item(entry, 1).number(), item(entry, 2).number()};
  }
  for (const JsonField& entry : saved["fallbacks"].items()) {
    state.fallbacks.push_back({item(entry, 0).string(), item(entry, 1).string()});
  }
  state.hidden_digest = saved["hidden_digest"].string();
  if (saved["fitted"].given()) state.fit_choices = saved["fitted"].json();
  state.samples_changed = has_other_samples;
  return state;
}

fs::path CalibrationPass::hidden_path(int64_t blocks) const {
  return folder->work_directory() / fmt::format("after-{}-blocks.f32", blocks);
}

void CalibrationPass::check_files(const CalibrationState& state, const File& hidden) const {
  const auto is_intact = [&](const auto& entry) {
    return entry.first < selection.conversions.size() &&
           writer->digest(entry.first) == entry.second;
  };
  if (std::ranges::all_of(state.digests, is_intact) &&
      hub::sha256_of(hidden, 0, hidden.size()) == state.hidden_digest)
    return;
  fail("--resume: the files in {} are damaged; replace --resume by --overwrite to start again",
       printable(folder->path().string()));
}

void CalibrationPass::save(CalibrationState& state, File& hidden) const {
  for (const auto& [index, distortion] : state.done) {
    if (!state.digests.contains(index)) state.digests[index] = writer->digest(index);
  }
  state.hidden_digest = hub::sha256_of(hidden, 0, hidden.size());
  hidden.sync();
  writer->files().sync();
  folder->save_state(state.to_json().dump());
  fs::remove(hidden_path(state.finished_blocks - 1));
}

void CalibrationPass::run(CalibrationState& state) const {
  Transport& ranks = ctx.ranks;
  const auto subgraphs = partition_blocks(settings.model, selection, settings.smoothing);
  const Samples local_samples = samples_of_rank(samples, ranks.rank(), ranks.size());
  BlockWeights weights(settings.model, selection, shards);
  Calibrator calibrator(settings, local_samples, weights, ctx);

  std::array<int64_t, 2> start = {state.finished_blocks, folder != nullptr ? 1 : 0};
  ranks.broadcast(std::as_writable_bytes(std::span(start)));
  state.finished_blocks =
      check_in_range("the saved count of blocks", start[0], 0, std::ssize(subgraphs));
  ActivationStores stores;
  if (state.finished_blocks > 0) {
    std::optional<File> file;
    if (folder != nullptr)
      check_files(state, file.emplace(hidden_path(state.finished_blocks), O_RDONLY));
    const Graph& model = settings.model;
    const std::vector<ActivationId> carried =
        live_in_activations(model)[layer_starts(model)[state.finished_blocks]];
    uint64_t offset = 0;
    for (const ActivationId activation : carried) {
      ActivationStore& store =
          stores.emplace(activation, calibrator.new_store(model.activations[activation].width))
              .first->second;
      load_hidden(store, samples, ranks, file ? &*file : nullptr, offset);
    }
  }

  const auto tokens = static_cast<uint64_t>(count_tokens(samples));
  while (state.finished_blocks < std::ssize(subgraphs)) {
    const std::vector<Subgraph>& block = subgraphs[state.finished_blocks];
    uint64_t subgraphs_done = 0;
    const auto show_progress = [&] {
      reporter.progress({"Calibrating",
                         state.finished_blocks * tokens + subgraphs_done++ * tokens / block.size(),
                         subgraphs.size() * tokens, Progress::Unit::tokens});
    };
    show_progress();
    calibrator.compress(block, stores, state.fallbacks, show_progress);
    weights.flush(writer, state.done);
    ++state.finished_blocks;
    if (start[1] == 0) continue;

    std::optional<File> file;
    if (folder != nullptr)
      file.emplace(hidden_path(state.finished_blocks), O_RDWR | O_CREAT | O_TRUNC);
    for (const auto& [activation, store] : stores)
      save_hidden(store, samples, ranks, file ? &*file : nullptr);
    if (file) save(state, *file);
  }
}

}  // namespace shardfit
