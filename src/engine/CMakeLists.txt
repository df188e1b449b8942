shardfit_module(engine
  SOURCES bench.cpp generation_settings.cpp request.cpp sampler.cpp scheduler.cpp scoring.cpp
  USES health text
  EXPORTS generation.h measurement.h)
