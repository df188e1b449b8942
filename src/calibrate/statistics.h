#pragma once

#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "calibrate/hessian.h"
#include "calibrate/mirror.h"

namespace shardfit {

/// What calibration knows of a layer's inputs. Every rank has the same.
struct Statistics {
  int64_t tokens = 0;
  std::vector<float> largest;  ///< Magnitude, of each input.
  std::vector<float> squares;  ///< Their sum, of each input.
  std::optional<Hessian> hessian;
  std::optional<Hessian> output_metric;  ///< What errors in the outputs cost, where that is known.
};

/// Sums over this rank's tokens. The products run on its device.
class Observer {
 public:
  Observer(int64_t width, bool wants_hessian, const Crew& crew);

  /// What it takes on the host, with the Hessian, and on the device.
  static std::pair<uint64_t, uint64_t> bytes_for(int64_t width, const Strides& strides,
                                                 DeviceKind kind, int threads);

  /// Takes a row for each token. Its weight scales it in the Hessian.
  void add(std::span<const float> rows, std::span<const float> weights);
  /// All ranks call it together. It is then ready for another layer of that width. A sum that is
  /// not finite is a CheckError that names the `layer`.
  Statistics finish(const std::string& layer);

 private:
  void multiply();

  int64_t width_;
  const Crew& crew_;
  Statistics sums_;
  std::vector<float> square_;
  std::span<float> waiting_;  // A row for each input, and a column for each token.
  int64_t waiting_tokens_ = 0;
  std::unique_ptr<Device> device_;
  std::optional<Mirror> to_device_;
  std::optional<Mirror> from_device_;
  Region inputs_;
  Region products_;
  std::vector<std::unique_ptr<Program>> panels_;
};

}  // namespace shardfit
