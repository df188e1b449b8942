shardfit_module(engine
  SOURCES bench.cpp engine.cpp generation_settings.cpp request.cpp sampler.cpp scheduler.cpp
          scoring.cpp stop_strings.cpp
  USES health text
  EXPORTS generation.h measurement.h)
