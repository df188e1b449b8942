shardfit_module(checkpoint
  SOURCES adapter_files.cpp any_model.cpp config_file.cpp checkpoint.cpp checkpoint_writer.cpp names.cpp
          file_names.cpp folder_swap.cpp output_folder.cpp output_target.cpp
          quantization_config.cpp roles.cpp safetensors.cpp side_files.cpp
          stored_weight.cpp weight_reader.cpp weight_views.cpp safetensors_writer.cpp
  USES encoding hub
  LINKS simdjson::simdjson PkgConfig::pcre2)
