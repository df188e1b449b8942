#include "model/family.h"

namespace shardfit::family {

Spec mistral(const JsonField& config) {
  Spec spec = read_decoder(config, {.max_positions = 131'072, .kv_heads = 8});
  assign_windows(config, read_window(config), 0, spec);
  return spec;
}

}  // namespace shardfit::family
