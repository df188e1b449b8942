#include "calibrate/replay.h"

#include <fcntl.h>

#include "base/error.h"
#include "checkpoint/formats/weight_reader.h"

namespace shardfit {

void replay_finished_blocks(const Pass& pass, const Subject& written, PassState& state) {
  Calibrator::Settings settings = pass.settings;
  settings.spills |= pass.crew.ranks.size() > 1;  // Only one rank's samples fit in memory.
  const std::vector<File> shards = written.open_shards();
  std::map<std::pair<std::string_view, int64_t>, const Parameter*> parameters;
  for (const Parameter& parameter : written.model->parameters)
    parameters[{parameter.name, parameter.source().rows_before}] = &parameter;

  BlockWeights weights(settings.model, pass.selection, pass.shards);
  weights.read_from([&](ParameterId id, int64_t expert) {
    const Parameter& original = settings.model.parameters[id];
    const StoredWeight& source =
        parameters.at({original.name, original.source().rows_before})->source(expert);
    const Matrix& matrix = source.matrix;
    std::vector<std::byte> packed(matrix.bytes());
    WeightReader(source, shards).read({0, matrix.rows}, packed.data());
    std::vector<float> values(matrix.rows * matrix.columns);
    decode_tile(matrix, packed.data(), {0, matrix.rows}, {0, matrix.columns}, values.data());
    return values;
  });
  const auto legs = schedule_legs(settings.model, pass.selection, settings.smoothing);
  Calibrator calibrator(settings, pass.samples, weights, pass.crew);
  Spools spools = calibrator.embed();
  check_in_range("the saved count of blocks", state.blocks, 0, std::ssize(legs));
  for (int64_t block = 0; block < state.blocks; ++block) {
    for (const Leg& leg : legs[block]) calibrator.forward(leg, spools);
  }

  File file(pass.hidden_path(state.blocks), O_RDWR | O_CREAT | O_TRUNC);
  for (const auto& [value, spool] : spools) {
    std::vector<float> row(spool.width());
    for (int64_t token = 0, tokens = count_tokens(pass.samples); token < tokens; ++token) {
      spool.read(token, row);
      file.write({reinterpret_cast<const char*>(row.data()), row.size() * sizeof(float)});
    }
  }
  pass.save(state, file);
}

}  // namespace shardfit
