shardfit_module(api
  SOURCES dataset.cpp files_state.cpp input.cpp machine.cpp model.cpp model_files.cpp
          plan_together.cpp compress.cpp
  USES engine compress
  EXPORTS dataset.h input.h model.h model_files.h shardfit.h)
add_library(shardfit::shardfit ALIAS shardfit_api)
