#include "comm/mpi/processes.h"

#include <algorithm>
#include <chrono>
#include <cstring>

#include "base/plugin.h"

namespace shardfit::mpi {
namespace {

constexpr int kTag = 0;
constexpr uint64_t kIncomingFloats = 2 * Transport::kParcelFloats;

Library& open_library() {
  // Open MPI's own plug-ins need to see its symbols.
  return open_plugin<Library>("MPI", "libshardfit_mpi.so", "shardfit_mpi", SHARDFIT_SEAM_VERSION,
                              "MPI to build and run", RTLD_GLOBAL);
}

std::optional<int> process_count(const char* name) {
  const std::optional<int64_t> count = parse_integer(environment(name).value_or(""));
  if (!count) return std::nullopt;
  return static_cast<int>(check_in_range(name, *count, 1, limits::kRanks));
}

// A Slurm batch script sets only SLURM_NTASKS. The shell of `srun --pty` has the step's task count,
// but the commands that are typed there run as single processes.
int slurm_tasks() {
  return environment("SLURM_PTY_PORT") ? 1 : process_count("SLURM_STEP_NUM_TASKS").value_or(1);
}

[[noreturn]] void fail_to_join(int launched, int joined) {
  fail<IoError>(
      "the launcher has started {} processes, but MPI sees {}; use the mpirun of the MPI that "
      "shardfit was built with, or srun --mpi=pmix",
      launched, joined);
}

}  // namespace

std::string absence() {
  return plugin_load_error(open_library);
}

int launched_processes() {
  // Open MPI sets the first variable, and MPICH the second.
  for (const char* name : {"OMPI_COMM_WORLD_SIZE", "PMI_SIZE"}) {
    if (const std::optional<int> count = process_count(name)) return *count;
  }
  // Slurm's tasks can find each other only through PMIx.
  return environment("PMIX_RANK") ? slurm_tasks() : 1;
}

void check_alone() {
  if (!environment("OMPI_COMM_WORLD_SIZE") && slurm_tasks() > 1) fail_to_join(slurm_tasks(), 1);
}

std::shared_ptr<Processes> Processes::join(const LastWords& last_words) {
  auto watch = std::make_unique<Watch>(open_library(), last_words);
  if (watch->size() != launched_processes()) fail_to_join(launched_processes(), watch->size());
  return std::make_shared<Processes>(std::move(watch));
}

Processes::Processes(std::unique_ptr<Watch> watch)
    : Transport(watch->rank(), watch->size()),
      outgoing_(kParcelFloats),
      incoming_(kIncomingFloats),
      watch_(std::move(watch)) {
  requests_.reserve(2 * static_cast<size_t>(size()));
}

void Processes::begin_send(int64_t to, std::span<const std::byte> bytes) {
  watch_->call([&](Library& mpi) {
    return mpi.begin_send(static_cast<int>(to), kTag, bytes.data(), static_cast<int>(bytes.size()),
                          &requests_.emplace_back());
  });
  check();
}

void Processes::begin_receive(int64_t from, std::span<std::byte> bytes) {
  watch_->call([&](Library& mpi) {
    return mpi.begin_receive(static_cast<int>(from), kTag, bytes.data(),
                             static_cast<int>(bytes.size()), &requests_.emplace_back());
  });
  check();
}

// Polls, because MPI's waits would spin on a core for as long as the user takes to type. Each sleep
// is a small fraction of the time waited so far, so it adds little latency.
void Processes::await_all() {
  using namespace std::chrono_literals;
  using Clock = std::chrono::steady_clock;
  const Clock::time_point start = Clock::now();
  for (Request& request : requests_) {
    for (bool done = false;;) {
      watch_->call([&](Library& mpi) { return mpi.test(&request, &done); });
      check();
      if (done) break;
      const Clock::duration waited = Clock::now() - start;
      waited < 5ms ? std::this_thread::yield()
                   : std::this_thread::sleep_for(std::min<Clock::duration>(waited / 64, 5ms));
    }
  }
  requests_.clear();
}

void Processes::send_parcel(int to, std::span<const std::byte> bytes) {
  check();
  std::memcpy(outgoing_.data(), bytes.data(), bytes.size());
  begin_send(to, std::as_bytes(std::span(outgoing_)).first(bytes.size()));
  await_all();
}

void Processes::receive_parcel(int from, std::span<std::byte> bytes) {
  check();
  begin_receive(from, std::as_writable_bytes(std::span(incoming_)).first(bytes.size()));
  await_all();
  std::memcpy(bytes.data(), incoming_.data(), bytes.size());
}

// MPI_Allreduce guarantees neither a summation order nor identical bits on every rank, and ranks
// that differ in one bit may route to different experts. A short message takes one hop, and each
// rank sums all of it. A long message uses reduce-scatter followed by all-gather.
void Processes::add_parcel(Range group, std::span<const float> in, std::span<float> out) {
  check();
  const bool in_one_hop = in.size() * group.size() <= kIncomingFloats;
  const auto part_of = [&](int64_t member) {
    const Range part = in_one_hop
                           ? Range{0, std::ssize(in)}
                           : even_part(std::ssize(in), 1, member - group.begin, group.size());
    return std::span(outgoing_).subspan(part.begin, part.size());
  };
  const std::span<float> own = part_of(rank());
  const auto addend_of = [&](int64_t member) {
    return std::span(incoming_).subspan((member - group.begin) * own.size(), own.size());
  };
  const auto trade = [&](const auto& given_to, const auto& taken_from) {
    for (int64_t member = group.begin; member < group.end; ++member) {
      if (member == rank()) continue;
      begin_receive(member, std::as_writable_bytes(taken_from(member)));
      begin_send(member, std::as_bytes(given_to(member)));
    }
    await_all();
  };

  std::ranges::copy(in, outgoing_.begin());
  trade(part_of, addend_of);
  std::ranges::copy(own, addend_of(rank()).begin());
  const float* sum = addend_of(group.begin).data();
  for (int64_t member = group.begin + 1; member < group.end; ++member) {
    add_floats(sum, addend_of(member).data(), own);
    sum = own.data();
  }
  if (!in_one_hop) trade([&](int64_t /*member*/) { return own; }, part_of);
  std::copy_n(outgoing_.begin(), out.size(), out.begin());
}

}  // namespace shardfit::mpi
