shardfit_module(engine
  SOURCES bench.cpp draft_policy.cpp drafter.cpp generation_settings.cpp request.cpp sampler.cpp
          scheduler.cpp scoring.cpp slot_manager.cpp
  USES health text
  EXPORTS generation.h measurement.h)
