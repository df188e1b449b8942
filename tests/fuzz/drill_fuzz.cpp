// Fuzzes the parser of the fault injection script in SHARDFIT_FAULT.

#include "drill/script.h"
#include "shardfit/error.h"

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  try {
    shardfit::drill::read_script({reinterpret_cast<const char*>(data), size});
  } catch (const shardfit::InputError&) {
    return 0;
  }
  return 0;
}
