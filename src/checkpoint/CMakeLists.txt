shardfit_module(checkpoint
  SOURCES checkpoint.cpp safetensors.cpp safetensors_writer.cpp
  USES encoding hub
  LINKS simdjson::simdjson)
