shardfit_module(checkpoint
  SOURCES checkpoint.cpp checkpoint_writer.cpp names.cpp quantization_config.cpp roles.cpp safetensors.cpp stored_weight.cpp
          weight_reader.cpp weight_views.cpp safetensors_writer.cpp
  USES encoding hub
  LINKS simdjson::simdjson PkgConfig::pcre2)
