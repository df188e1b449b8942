shardfit_module(checkpoint
  SOURCES adapter_files.cpp any_model.cpp checkpoint.cpp checkpoint_writer.cpp config_file.cpp
          file_names.cpp folder_swap.cpp names.cpp output_folder.cpp output_target.cpp
          quantization_config.cpp roles.cpp safetensors.cpp safetensors_writer.cpp side_files.cpp
          stored_weight.cpp weight_reader.cpp weight_views.cpp
  USES quant hub
  LINKS simdjson::simdjson PkgConfig::pcre2)
