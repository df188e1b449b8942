// A loaded model, which generates text, computes logits, evaluates and serves.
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

/// A model that is loaded onto devices according to a plan. Destroying the model returns all its
/// memory to the system. Use it from one thread at a time. An exception from a callback cancels the
/// call. After a device fault, a call either recovers and continues or throws FaultError.
class Model {
 public:
  /// Plans and loads the model. If no placement fits, throws DoesNotFitError before downloading any
  /// weights.
  explicit Model(const ModelFiles& files, const PlacementOptions& options = {},
                 const CheckOptions& checks = {});
  Model(const ModelFiles& files, const Plan& plan, const CheckOptions& checks = {});
  Model(Model&& other) noexcept;
  Model& operator=(Model&& other) noexcept;
  ~Model();

  /// Returns the plan from the constructor or from the last `dispatch`.
  const Plan& plan() const;
  /// Returns the plan in use, which differs from `plan()` if fault recovery has replanned. The
  /// reference is valid until the model is next used.
  const Plan& current_plan() const;
  /// Returns all fault recoveries since the constructor or the last `dispatch`.
  std::vector<Recovery> recoveries() const;

  /// Reloads the model with another plan. The old memory is freed first, so both placements are
  /// never held at once. If the plan is rejected, the model stays as it was.
  void dispatch(const Plan& plan);
  /// Frees all memory and clears the record of faults. `dispatch` loads the model again.
  void unload();

  /// Generates from one input. `on_text` receives the text as it is generated, in pieces of valid
  /// UTF-8.
  Generation generate(const Input& input, const GenerationOptions& options = {},
                      const std::function<void(std::string_view)>& on_text = {});
  /// Generates from several inputs. The plan's batch size limits how many run at once. Results are
  /// in input order.
  std::vector<Generation> generate_batch(std::span<const Input> inputs,
                                         const GenerationOptions& options = {});
  /// Like `generate_batch`, but passes each result to `take` as soon as it and all earlier results
  /// are done.
  void generate_each(std::span<const Input> inputs, const GenerationOptions& options,
                     const std::function<void(Generation)>& take);

  /// Calls `take` with the logits [vocabulary] of each position in turn. The first `prefill` tokens
  /// (by default all) are prefilled in chunks. The rest are decoded one at a time with the KV
  /// cache.
  void logits(std::span<const int32_t> tokens,
              const std::function<void(std::span<const float>)>& take,
              std::optional<int64_t> prefill = std::nullopt);
  /// Atomically writes the logits to a safetensors file, as the F32 tensor `logits` [tokens,
  /// vocabulary].
  void save_logits(std::span<const int32_t> tokens, const std::filesystem::path& path,
                   std::optional<int64_t> prefill = std::nullopt);

  /// Measures perplexity. With a baseline, also measures KL divergence and top-1 agreement.
  Evaluation evaluate(Dataset dataset, Model* baseline = nullptr);
  BenchResult bench(const BenchOptions& options = {});
  /// Serves requests until `server` is stopped. An error that is not specific to one request fails
  /// all pending requests and is rethrown.
  void serve(Server& server);

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace shardfit
