shardfit_module(api
  SOURCES compress.cpp dataset.cpp doctor.cpp drafter_planning.cpp files_loader.cpp files_state.cpp
          finetune.cpp input.cpp job.cpp job_state.cpp machine.cpp merge.cpp model.cpp
          model_files.cpp planning.cpp recipe_run.cpp server.cpp
  USES compress fault_injection server train
  EXPORTS dataset.h doctor.h input.h job.h model.h model_files.h shardfit.h)
set_source_files_properties(job_state.cpp PROPERTIES
  COMPILE_DEFINITIONS SHARDFIT_VERSION="${PROJECT_VERSION}")
add_library(shardfit::shardfit ALIAS shardfit_api)
