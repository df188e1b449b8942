#pragma once

#include <chrono>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "shardfit/error.h"
#include "verify/model_source.h"

namespace shardfit {

/// The logits after these tokens are not finite, and it is not yet known who is to blame.
class NotFiniteError : public CheckError {
 public:
  explicit NotFiniteError(std::span<const TokenId> tokens)
      : CheckError("the logits are not finite"),
        tokens_(std::make_shared<std::vector<TokenId>>(tokens.begin(), tokens.end())) {}
  const std::vector<TokenId>& tokens() const { return *tokens_; }

 private:
  std::shared_ptr<const std::vector<TokenId>> tokens_;
};

/// It is known: the model gives them on any device. The same model may still answer other tokens.
class ModelNotFiniteError : public CheckError {
 public:
  using CheckError::CheckError;
};

/// Keeps a model loaded on hardware that has passed its checks. After a fault that it cannot get
/// round it holds no memory, and tries again when it is next asked.
class Supervisor {
 public:
  /// Loads the model. The source must outlive this.
  Supervisor(ModelSource& source, Plan plan, Rig rig, bool strict);

  /// After a recovery this is another runner, whose batch and chunk may be smaller.
  Runner& runner();
  const Plan& plan() const { return plan_; }
  const std::vector<Recovery>& recoveries() const { return recoveries_; }
  const cpu::Kernels& kernels() const { return *rig_.kernels; }

  /// Does work on the runner that shows nothing to the user. Returns false if that met a fault and
  /// the model was recovered: every sequence is then empty, and the work is to be done again. A
  /// second fault before any token is released is an error.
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
  /// Says that the logits of so many more tokens have been put to use.
  void release(int64_t tokens);

  /// Asked when logits are not finite. True if an earlier search has found that the model itself
  /// gives such logits, so that another would only hold up the other work.
  bool blames_model();
  /// The error for that case.
  ModelNotFiniteError known_fault() const;

 private:
  std::unique_ptr<Runner> load_and_probe();
  void diagnose(const std::vector<TokenId>& tokens);
  [[noreturn]] void blame_model(std::string message);
  /// `is_repeatable` is false for a fault that has been seen only once.
  void recover(const FaultError& error, bool is_repeatable = true);
  void avoid(const FaultError& error);
  void check_may_recover(const FaultError& error) const;
  [[noreturn]] void give_up(const FaultError& error, std::string_view reason) const;

  ModelSource& source_;
  Plan plan_;
  Rig rig_;
  bool strict_;
  std::vector<Recovery> recoveries_;
  bool is_retrying_ = false;
  std::string model_fault_;  // What the last search found, if that blamed the model.
  std::optional<std::chrono::steady_clock::time_point> failing_since_;  // With no token since.
  std::unique_ptr<Runner> runner_;
};

}  // namespace shardfit
