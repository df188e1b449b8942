shardfit_module(checkpoint
  SOURCES checkpoint.cpp model_source.cpp module_names.cpp row_blocks.cpp tensor_roles.cpp
          formats/adapter_files.cpp formats/quantization_config.cpp formats/stored_weight.cpp
          formats/weight_reader.cpp formats/weight_views.cpp safetensors/header.cpp
          safetensors/shard_writer.cpp safetensors/stream_writer.cpp writer/model_writer.cpp
          writer/file_names.cpp writer/folder_swap.cpp writer/output_folder.cpp
          writer/output_target.cpp writer/resume_state.cpp writer/side_files.cpp
  USES quant hub
  LINKS simdjson::simdjson PkgConfig::pcre2)
