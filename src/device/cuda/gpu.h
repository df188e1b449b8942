// Error handling and resource ownership on top of the CUDA plug-in's interface.

#pragma once

#include <memory>
#include <string_view>

#include "device/cuda/runtime.h"

namespace shardfit::cuda {

/// Throws DeviceLostError, with a message that says how to restart without that GPU.
[[noreturn]] void fail_as_lost(int gpu, std::string_view cause);

/// One GPU of a `Runtime`. It turns statuses into exceptions, and raw handles into smart pointers.
struct Gpu {
  template <typename T>
  struct Releaser {
    Runtime* runtime = nullptr;
    int index = 0;
    Status (Runtime::*release)(T*) = nullptr;

    // A destructor cannot report errors. A serious CUDA error is sticky, so the next call sees it.
    void operator()(T* handle) const {
      static_cast<void>(runtime->select(index));
      static_cast<void>((runtime->*release)(handle));
    }
  };
  template <typename T>
  using Owned = std::unique_ptr<T, Releaser<T>>;

  Runtime* runtime = nullptr;
  int index = 0;

  /// Throws DeviceLostError for a sticky CUDA error, IoError when out of memory, and otherwise
  /// CheckError.
  void check(const Status& status) const;
  void select() const { check(runtime->select(index)); }

  template <typename T>
  Owned<T> own(T* handle, Status (Runtime::*release)(T*)) const {
    return {handle, {runtime, index, release}};
  }

  /// Calls `create` with the arguments and an output pointer, and returns the new handle.
  template <typename T, typename Create, typename... Arguments>
  Owned<T> make(Create create, Status (Runtime::*release)(T*), Arguments... arguments) const {
    T* handle = nullptr;
    check((runtime->*create)(arguments..., &handle));
    return own(handle, release);
  }
};

}  // namespace shardfit::cuda
