#pragma once

#include <memory>
#include <stdexcept>
#include <string>
#include <vector>

#include "shardfit/fault.h"

namespace shardfit {

/// The base of all that shardfit throws. A message names the cause, the rule and the cure.
class Error : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

/// Bad usage or bad input: a flag, a file's contents, a limit.
class InputError : public Error {
 public:
  using Error::Error;
};

/// The system let us down: a full disk, a failed read, a network that does not answer.
class IoError : public Error {
 public:
  using Error::Error;
};

/// A device fault or a failed check, such as logits that are not finite.
class CheckError : public Error {
 public:
  using Error::Error;
};

/// A failed check for which devices or links are to blame.
class FaultError : public CheckError {
 public:
  FaultError(const std::string& message, std::vector<Fault> faults)
      : CheckError(message), faults_(std::make_shared<std::vector<Fault>>(std::move(faults))) {}
  const std::vector<Fault>& faults() const { return *faults_; }

 private:
  std::shared_ptr<const std::vector<Fault>> faults_;  // Copying an exception must not throw.
};

/// A GPU has failed for good. The process can use none of its GPUs again, so it must be restarted.
class DeviceLostError : public FaultError {
 public:
  DeviceLostError(const std::string& message, int gpu)
      : DeviceLostError(message, gpu,
                        {{Fault::Kind::lost, "cuda:" + std::to_string(gpu), {}, {}}}) {}
  DeviceLostError(const std::string& message, int gpu, std::vector<Fault> all)
      : FaultError(message, std::move(all)), gpu_(gpu) {}
  /// The one that reported it, as "cuda:N".
  std::string device() const { return "cuda:" + std::to_string(gpu_); }
  int gpu() const { return gpu_; }

 private:
  int gpu_;
};

}  // namespace shardfit
