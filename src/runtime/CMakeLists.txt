shardfit_module(runtime
  SOURCES arena.cpp executor.cpp open_devices.cpp read_ahead.cpp sequences.cpp stages.cpp
  USES plan device)
