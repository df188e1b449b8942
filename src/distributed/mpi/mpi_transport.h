// The transport for ranks that are processes started by `mpirun` or `srun`.
#pragma once

#include <memory>

#include "distributed/mpi/heartbeat.h"
#include "distributed/transport.h"

namespace shardfit::mpi {

/// Returns how many processes the launcher started, including this one.
int launched_processes();
/// Throws an IoError if `srun` started several tasks that MPI cannot connect to each other. Each
/// task would otherwise run all ranks of a sharded model by itself.
void check_launcher();

/// Returns why the MPI plug-in cannot be loaded, or an empty string. Does not initialize MPI.
std::string unavailable_reason();

/// A process can call `join` only once.
class MpiTransport final : public Transport {
 public:
  static std::shared_ptr<MpiTransport> join(const FatalHandler& on_fatal);
  explicit MpiTransport(std::unique_ptr<Heartbeat> heartbeat);

  void raise(const Failure& failure) override { heartbeat_->raise(failure); }
  void check() const override { heartbeat_->check(); }
  /// See `Heartbeat::end`.
  int end(int status) { return heartbeat_->end(status); }

 private:
  void send_fragment(int to, std::span<const std::byte> bytes) override;
  void receive_fragment(int from, std::span<std::byte> bytes) override;
  void all_reduce_fragment(Range group, std::span<const float> in, std::span<float> out) override;

  void begin_send(int64_t to, std::span<const std::byte> bytes);
  void begin_receive(int64_t from, std::span<std::byte> bytes);
  void await_all();

  std::vector<float> outgoing_;
  std::vector<float> incoming_;
  std::vector<Request> requests_;
  // Declared last so that it is destroyed first: MPI may use the buffers for as long as it runs.
  std::unique_ptr<Heartbeat> heartbeat_;
};

}  // namespace shardfit::mpi
