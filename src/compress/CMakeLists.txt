shardfit_module(compress
  SOURCES compatibility.cpp compress.cpp convert.cpp inspect.cpp method.cpp model_writer.cpp
          output_config.cpp pieces.cpp recipe.cpp recipe_reader.cpp recipe_schemes.cpp
          recipe_stages.cpp report_json.cpp selection.cpp transformers_quirks.cpp treatment.cpp
          yaml.cpp
  USES checkpoint
  LINKS PkgConfig::yaml
  EXPORTS compress.h inspect.h)
