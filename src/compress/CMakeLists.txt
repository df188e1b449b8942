shardfit_module(compress
  SOURCES compress.cpp compression_spec.cpp inspect.cpp selection.cpp output/compatibility.cpp
          output/model_writer.cpp output/output_config.cpp output/report_json.cpp
          output/transformers_quirks.cpp recipe/config_groups.cpp recipe/layer_recipe.cpp
          recipe/reader.cpp recipe/recipe.cpp recipe/stages.cpp recipe/yaml.cpp rtn/row_blocks.cpp
          rtn/tensor_converter.cpp
  USES checkpoint
  LINKS PkgConfig::yaml
  EXPORTS compress.h inspect.h)
