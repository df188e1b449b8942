// A library for LD_PRELOAD that kills the program just before its Nth rename or removal of a file,
// where N is KILL_POINT. If NO_LINKS is set, creating a hard or symbolic link fails too.
#include <dlfcn.h>

#include <atomic>
#include <cerrno>
#include <csignal>
#include <cstdlib>

namespace {

template <typename... Arguments>
int call_next(const char* name, Arguments... arguments) {
  return reinterpret_cast<int (*)(Arguments...)>(::dlsym(RTLD_NEXT, name))(arguments...);
}

template <typename... Arguments>
int kill_or_call(const char* name, Arguments... arguments) {
  static std::atomic<long> calls = 0;
  const char* point = std::getenv("KILL_POINT");
  if (point != nullptr && ++calls == std::strtol(point, nullptr, 10)) std::raise(SIGKILL);
  return call_next(name, arguments...);
}

int refuse_or_link(const char* name, const char* from, const char* to) {
  if (std::getenv("NO_LINKS") == nullptr) return call_next(name, from, to);
  errno = EPERM;
  return -1;
}

}  // namespace

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name)
extern "C" {
int rename(const char* from, const char* to) noexcept {
  return kill_or_call("rename", from, to);
}
int remove(const char* path) noexcept {
  return kill_or_call("remove", path);
}
int rmdir(const char* path) noexcept {
  return kill_or_call("rmdir", path);
}
int unlink(const char* path) noexcept {
  return kill_or_call("unlink", path);
}
int unlinkat(int folder, const char* path, int flags) noexcept {
  return kill_or_call("unlinkat", folder, path, flags);
}
int link(const char* from, const char* to) noexcept {
  return refuse_or_link("link", from, to);
}
int symlink(const char* from, const char* to) noexcept {
  return refuse_or_link("symlink", from, to);
}
}
// NOLINTEND(readability-inconsistent-declaration-parameter-name)
