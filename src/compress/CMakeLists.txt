shardfit_module(compress
  SOURCES any_model.cpp compatibility.cpp compress.cpp convert.cpp inspect.cpp method.cpp
          model_writer.cpp output_config.cpp output_folder.cpp pieces.cpp recipe.cpp
          recipe_reader.cpp recipe_schemes.cpp selection.cpp side_files.cpp treatment.cpp yaml.cpp
  USES checkpoint
  LINKS PkgConfig::yaml
  EXPORTS compress.h inspect.h)
