// Converts the report of `compress` to the JSON that `--json` prints, and back.
#pragma once

#include "base/json.h"
#include "shardfit/compress.h"

namespace shardfit {

Json::Object report_fields(const CompressReport& report);
CompressReport report_from(const Json& fields);

}  // namespace shardfit
