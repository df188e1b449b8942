#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string_view>
#include <vector>

#include "shardfit/dataset.h"
#include "shardfit/generation.h"
#include "shardfit/measurement.h"
#include "shardfit/model_files.h"
#include "shardfit/server.h"

namespace shardfit {

/// A model in memory, placed by a plan. Destroying it returns all of that memory to the system.
/// Use it from one thread at a time. A callback that throws cancels its call. A call that meets a
/// device fault recovers and goes on, or else throws a FaultError.
class Model {
 public:
  /// Throws DoesNotFitError, before any weights are downloaded, if nothing fits.
  explicit Model(const ModelFiles& files, const PlacementOptions& options = {},
                 const CheckOptions& checks = {});
  Model(const ModelFiles& files, const Plan& plan, const CheckOptions& checks = {});
  Model(Model&& other) noexcept;
  Model& operator=(Model&& other) noexcept;
  ~Model();

  /// The one that was dispatched.
  const Plan& plan() const;
  /// The one in use, which a recovery may have made. It lasts until the model is next used.
  const Plan& current_plan() const;
  /// All since the model was dispatched.
  std::vector<Recovery> recoveries() const;

  /// Loads the model again under another plan. The old memory is freed first, so the two never add
  /// up; a plan that is refused leaves the model as it was.
  void dispatch(const Plan& plan);
  /// Frees all memory, and forgets every fault. `dispatch` loads the model again.
  void unload();

  /// `on_text` gets the answer as it comes, in pieces of valid UTF-8.
  Generation generate(const Input& input, const GenerationOptions& options = {},
                      const std::function<void(std::string_view)>& on_text = {});
  /// Runs up to the plan's batch at once. Results are in the order of the inputs.
  std::vector<Generation> generate_batch(std::span<const Input> inputs,
                                         const GenerationOptions& options = {});
  /// The same, but hands each result over as soon as those before it are done.
  void generate_each(std::span<const Input> inputs, const GenerationOptions& options,
                     const std::function<void(Generation)>& take);

  /// Gives `take` the logits after each token in turn. The first `prefill` tokens, by default all,
  /// are fed in chunks, and the rest one at a time through the cache.
  void logits(std::span<const int32_t> tokens,
              const std::function<void(std::span<const float>)>& take,
              std::optional<int64_t> prefill = std::nullopt);
  /// Writes them as safetensors, atomically: F32 `logits` [tokens, vocabulary].
  void save_logits(std::span<const int32_t> tokens, const std::filesystem::path& path,
                   std::optional<int64_t> prefill = std::nullopt);

  Evaluation evaluate(Dataset dataset, Model* baseline = nullptr);
  BenchResult bench(const BenchOptions& options = {});
  /// Answers the server's clients until it is stopped. An error that is not one request's own
  /// fails all that are waiting, and is thrown.
  void serve(Server& server);

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace shardfit
