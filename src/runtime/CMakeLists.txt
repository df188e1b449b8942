shardfit_module(runtime
  SOURCES arena.cpp call_inputs.cpp executor.cpp expert_cache.cpp expert_stream.cpp loader.cpp
          open_devices.cpp read_ahead.cpp sequences.cpp stages.cpp weight_files.cpp
  USES plan device)
