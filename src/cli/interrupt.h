#pragma once

namespace shardfit::cli {

/// From now on Ctrl-C, SIGTERM and SIGHUP first remove what is half written, and then end the
/// process as they would have. The Python package has its own end count as one, by
/// SHARDFIT_END_WITH_PARENT. It must be called before any thread is started.
void tidy_up_on_signals();

}  // namespace shardfit::cli
