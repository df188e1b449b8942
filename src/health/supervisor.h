// Keeps a model loaded, and reloads it to recover from faulty devices and corrupted copies.
#pragma once

#include <chrono>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "health/model_loader.h"
#include "shardfit/error.h"

namespace shardfit {

/// The logits after these tokens have NaN or infinity, and the cause is not yet known.
class NotFiniteError : public CheckError {
 public:
  explicit NotFiniteError(std::span<const TokenId> tokens)
      : CheckError("the logits are not finite"),
        tokens_(std::make_shared<std::vector<TokenId>>(tokens.begin(), tokens.end())) {}
  const std::vector<TokenId>& tokens() const { return *tokens_; }

 private:
  std::shared_ptr<const std::vector<TokenId>> tokens_;
};

/// The model itself gives NaN or infinity, on any device. It may still work for other inputs.
class ModelNotFiniteError : public CheckError {
 public:
  using CheckError::CheckError;
};

/// Owns a loaded model, and runs it only on hardware that has passed its checks. After a fault that
/// it cannot work around, the supervisor unloads the model. The next use then tries to load the
/// model again.
class Supervisor {
 public:
  /// Loads the model. The loader must outlive this object.
  Supervisor(ModelLoader& loader, ExecutionPlan plan, RuntimeEnv env, bool strict);

  /// A recovery replaces the runner, and the new runner's batch and chunk sizes may be smaller.
  Runner& runner();
  const Plan& plan() const { return plan_.report; }
  const std::vector<Recovery>& recoveries() const { return recoveries_; }
  const cpu::Kernels& kernels() const { return *env_.kernels; }

  /// Runs `work`, which must show nothing to the user. Returns false if the work hit a fault and
  /// the model was recovered. Every KV slot is then empty, and the caller must repeat the work.
  /// Throws if a second fault occurs before any token is passed to `commit_tokens`.
  template <typename Work>
  bool attempt(const Work& work) {
    runner();
    try {
      work();
      return true;
    } catch (const FaultError& error) {
      recover(error);
    } catch (const NotFiniteError& error) {
      diagnose(error.tokens());
    }
    return false;
  }
  /// Reports that `tokens` more tokens have been generated or scored.
  void commit_tokens(int64_t tokens);

  /// Call this when logits are not finite. Returns true if an earlier diagnosis blamed the model
  /// and not the hardware. The caller should then skip a new diagnosis, which would only delay
  /// other requests.
  bool blames_model();
  /// Returns the error to report when `blames_model` is true.
  ModelNotFiniteError known_fault() const;

 private:
  std::unique_ptr<Runner> load_and_probe();
  void diagnose(const std::vector<TokenId>& tokens);
  [[noreturn]] void blame_model(std::string message);
  /// `is_repeatable` is false for a fault that has been seen only once.
  void recover(const FaultError& error, bool is_repeatable = true);
  void work_around(const FaultError& error);
  void check_may_recover(const FaultError& error) const;
  [[noreturn]] void give_up(const FaultError& error, std::string_view reason) const;

  ModelLoader& loader_;
  ExecutionPlan plan_;
  RuntimeEnv env_;
  bool strict_;
  std::vector<Recovery> recoveries_;
  bool is_retrying_ = false;
  std::string model_fault_;  // The last diagnosis, if it blamed the model.
  // When logits stopped being finite. Reset when a token is committed.
  std::optional<std::chrono::steady_clock::time_point> failing_since_;
  std::unique_ptr<Runner> runner_;
};

}  // namespace shardfit
