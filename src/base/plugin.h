#pragma once

#include <dlfcn.h>

#include <string>

#include "base/error.h"
#include "base/strings.h"

namespace shardfit {

/// Opens a plug-in for the life of the process. Its one entry point gives null to any `version`
/// but its own. `needs` tells a user what else it takes.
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

/// Why `open` cannot open its plug-in, or nothing.
template <typename Open>
std::string trouble_of(const Open& open) {
  try {
    open();
    return "";
  } catch (const IoError& error) {
    return error.what();
  }
}

}  // namespace shardfit
