shardfit_module(api
  SOURCES compress.cpp dataset.cpp doctor.cpp files_source.cpp files_state.cpp input.cpp job.cpp
          job_state.cpp machine.cpp model.cpp model_files.cpp plan_together.cpp
  USES calibrate drill
  EXPORTS dataset.h doctor.h input.h job.h model.h model_files.h shardfit.h)
set_source_files_properties(job_state.cpp PROPERTIES
  COMPILE_DEFINITIONS SHARDFIT_VERSION="${PROJECT_VERSION}")
add_library(shardfit::shardfit ALIAS shardfit_api)
