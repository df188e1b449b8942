// The transport for ranks that are processes started by `mpirun` or `srun`.
#pragma once

#include <memory>

#include "comm/mpi/watch.h"
#include "comm/transport.h"

namespace shardfit::mpi {

/// Returns how many processes the launcher started, including this one.
int launched_processes();
/// Throws an IoError if `srun` started several tasks that MPI cannot join. Each task would
/// otherwise run all ranks of a sharded model by itself.
void check_alone();

/// Returns why the MPI plug-in cannot be loaded, or an empty string. Does not initialize MPI.
std::string absence();

/// A transport over MPI. A process can call `join` only once.
class Processes final : public Transport {
 public:
  static std::shared_ptr<Processes> join(const LastWords& last_words);
  explicit Processes(std::unique_ptr<Watch> watch);

  void raise(const Failure& failure) override { watch_->raise(failure); }
  void check() const override { watch_->check(); }
  /// See `Heartbeat::end`.
  int end(int status) { return watch_->end(status); }

 private:
  void send_parcel(int to, std::span<const std::byte> bytes) override;
  void receive_parcel(int from, std::span<std::byte> bytes) override;
  void add_parcel(Range group, std::span<const float> in, std::span<float> out) override;

  void begin_send(int64_t to, std::span<const std::byte> bytes);
  void begin_receive(int64_t from, std::span<std::byte> bytes);
  void await_all();

  std::vector<float> outgoing_;
  std::vector<float> incoming_;
  std::vector<Request> requests_;
  // Declared last so that it is destroyed first: MPI may use the buffers for as long as it runs.
  std::unique_ptr<Watch> watch_;
};

}  // namespace shardfit::mpi
