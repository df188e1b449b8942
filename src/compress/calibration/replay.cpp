#include "compress/calibration/replay.h"

#include <fcntl.h>

#include "base/error.h"
#include "train/float_weight_reader.h"

namespace shardfit {

void replay_finished_blocks(const CalibrationPass& pass, const CalibrationModel& written,
                            CalibrationState& state) {
  Calibrator::Settings settings = pass.settings;
  settings.spills_to_disk |= pass.ctx.ranks.size() > 1;  // Only one rank's samples fit in memory.
  const std::vector<File> shards = written.open_shards();
  std::map<std::pair<std::string_view, int64_t>, const Parameter*> parameters;
  for (const Parameter& parameter : written.model->parameters)
    parameters[{parameter.name, parameter.source().rows_before}] = &parameter;

  BlockWeights weights(settings.model, pass.selection, pass.shards);
  weights.override_reader([&](ParameterId id, int64_t expert) {
    const Parameter& original = settings.model.parameters[id];
    const StoredWeight& source =
        parameters.at({original.name, original.source().rows_before})->source(expert);
    return train::read_floats(source, shards, {0, source.matrix.rows});
  });
  const auto subgraphs = partition_blocks(settings.model, pass.selection, settings.smoothing);
  Calibrator calibrator(settings, pass.samples, weights, pass.ctx);
  ActivationStores stores;
  check_in_range("the saved count of blocks", state.finished_blocks, 0, std::ssize(subgraphs));
  for (int64_t block = 0; block < state.finished_blocks; ++block) {
    for (const Subgraph& subgraph : subgraphs[block]) calibrator.forward(subgraph, stores);
  }

  File file(pass.hidden_path(state.finished_blocks), O_RDWR | O_CREAT | O_TRUNC);
  for (const auto& [value, store] : stores) {
    std::vector<float> row(store.width());
    for (int64_t token = 0, tokens = count_tokens(pass.samples); token < tokens; ++token) {
      store.read(token, row);
      file.write({reinterpret_cast<const char*>(row.data()), row.size() * sizeof(float)});
    }
  }
  pass.save(state, file);
}

}  // namespace shardfit
