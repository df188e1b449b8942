shardfit_module(runtime
  SOURCES arena.cpp call_inputs.cpp executor.cpp open_devices.cpp read_ahead.cpp sequences.cpp
          stages.cpp
  USES plan device)
