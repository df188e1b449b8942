shardfit_module(runtime
  SOURCES arena.cpp call_inputs.cpp executor.cpp expert_cache.cpp expert_stream.cpp kernel_use.cpp
          leader.cpp loader.cpp open_devices.cpp rank.cpp read_ahead.cpp sequences.cpp
          simple_ops.cpp spill_file.cpp stages.cpp weight_files.cpp guard/courier.cpp
          guard/guarded_link.cpp guard/sentinel.cpp
  USES plan distributed)
