// Loads the CUDA, MPI and NCCL plug-ins with dlopen.
#pragma once

#include <dlfcn.h>

#include <string>

#include "base/error.h"
#include "base/strings.h"

namespace shardfit {

/// Loads a plug-in, which is never unloaded. The plug-in's entry point returns null unless
/// `version` matches its own. If loading fails, the error lists `needs` as the plug-in's
/// dependencies.
template <typename Interface>
Interface& open_plugin(std::string_view kind, const std::string& path, const char* entry_name,
                       const char* version, std::string_view needs, int flags = RTLD_LOCAL) {
  void* library = ::dlopen(path.c_str(), RTLD_NOW | flags);
  void* entry = library == nullptr ? nullptr : ::dlsym(library, entry_name);
  if (entry == nullptr) {
    fail<IoError>("the {} plug-in does not load ({}); it needs {}", kind, printable(::dlerror()),
                  needs);
  }
  Interface* opened = reinterpret_cast<Interface* (*)(const char*)>(entry)(version);
  if (opened == nullptr) {
    fail<IoError>("the {} plug-in {} is of another version of shardfit; build it again", kind,
                  printable(path));
  }
  return *opened;
}

/// Calls `open`. Returns "" on success, or the error message if `open` throws an IoError.
template <typename Open>
std::string plugin_load_error(const Open& open) {
  try {
    open();
    return "";
  } catch (const IoError& error) {
    return error.what();
  }
}

}  // namespace shardfit
