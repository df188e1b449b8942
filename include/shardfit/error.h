// The exceptions that shardfit throws.
#pragma once

#include <memory>
#include <stdexcept>
#include <string>
#include <vector>

#include "shardfit/fault.h"

namespace shardfit {

/// The base class of shardfit's exceptions. A message states the cause, the rule that was broken
/// and how to fix the problem.
class Error : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

/// Bad usage or bad input, such as an invalid flag, a malformed file or an exceeded limit.
class InputError : public Error {
 public:
  using Error::Error;
};

/// A system failure, such as a full disk, a failed read or an unreachable network.
class IoError : public Error {
 public:
  using Error::Error;
};

/// A device fault or a failed check, such as logits that are not finite.
class CheckError : public Error {
 public:
  using Error::Error;
};

/// A failed check that was traced to specific devices or links.
class FaultError : public CheckError {
 public:
  FaultError(const std::string& message, std::vector<Fault> faults)
      : CheckError(message), faults_(std::make_shared<std::vector<Fault>>(std::move(faults))) {}
  const std::vector<Fault>& faults() const { return *faults_; }

 private:
  std::shared_ptr<const std::vector<Fault>> faults_;  // Copying an exception must not throw.
};

/// A GPU has failed permanently. The process cannot use any GPU again, so it must be restarted.
class DeviceLostError : public FaultError {
 public:
  DeviceLostError(const std::string& message, int gpu)
      : DeviceLostError(message, gpu,
                        {{Fault::Kind::lost, "cuda:" + std::to_string(gpu), {}, {}}}) {}
  DeviceLostError(const std::string& message, int gpu, std::vector<Fault> all)
      : FaultError(message, std::move(all)), gpu_(gpu) {}
  /// Returns the GPU that reported the failure, as "cuda:N".
  std::string device() const { return "cuda:" + std::to_string(gpu_); }
  int gpu() const { return gpu_; }

 private:
  int gpu_;
};

}  // namespace shardfit
