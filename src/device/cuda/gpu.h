#pragma once

#include <memory>
#include <string_view>

#include "device/cuda/runtime.h"
#include "device/ops.h"

namespace shardfit::cuda {

/// Throws the DeviceLostError, which says how to restart.
[[noreturn]] void fail_as_lost(int gpu, std::string_view cause);

/// One GPU of a runtime: turns its statuses into errors, and its handles into owners.
struct Gpu {
  template <typename T>
  struct Releaser {
    Runtime* runtime = nullptr;
    int index = 0;
    Status (Runtime::*release)(T*) = nullptr;

    // A destructor has nobody to tell. An error that matters is sticky, and the next call gets it.
    void operator()(T* handle) const {
      static_cast<void>(runtime->select(index));
      static_cast<void>((runtime->*release)(handle));
    }
  };
  template <typename T>
  using Owned = std::unique_ptr<T, Releaser<T>>;

  Runtime* runtime = nullptr;
  int index = 0;

  /// Throws DeviceLostError for a sticky error, IoError for a lack of memory, else CheckError.
  void check(const Status& status) const;
  void select() const { check(runtime->select(index)); }

  template <typename T>
  Owned<T> own(T* handle, Status (Runtime::*release)(T*)) const {
    return {handle, {runtime, index, release}};
  }

  /// Calls `create` with the arguments and the place for the new handle.
  template <typename T, typename Create, typename... Arguments>
  Owned<T> make(Create create, Status (Runtime::*release)(T*), Arguments... arguments) const {
    T* handle = nullptr;
    const Status status = (runtime->*create)(arguments..., &handle);
    Owned<T> owned = own(handle, release);
    check(status);
    return owned;
  }
};

/// On a GPU, a buffer's handle is its address there.
template <typename T = std::byte>
T* address(const Region& region) {
  // NOLINTNEXTLINE(performance-no-int-to-ptr)
  return reinterpret_cast<T*>(reinterpret_cast<std::byte*>(region.buffer) + region.offset);
}

}  // namespace shardfit::cuda
