// Fuzzes the parser of the fault injection script in SHARDFIT_FAULT.

#include "fault_injection/script.h"
#include "shardfit/error.h"

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  try {
    shardfit::fault_injection::parse_script({reinterpret_cast<const char*>(data), size});
  } catch (const shardfit::InputError&) {
    return 0;
  }
  return 0;
}
