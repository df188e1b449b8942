shardfit_module(compress
  SOURCES any_model.cpp compatibility.cpp compress.cpp convert.cpp inspect.cpp output_config.cpp
          output_folder.cpp pieces.cpp selection.cpp side_files.cpp
  USES checkpoint
  EXPORTS compress.h inspect.h)
