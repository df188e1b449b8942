shardfit_module(hub
  SOURCES folder_source.cpp source.cpp
  USES base)
