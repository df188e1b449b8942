shardfit_module(health
  SOURCES checkup.cpp compare.cpp diagnosis_json.cpp fallback.cpp replay.cpp supervisor.cpp
  USES runtime
  EXPORTS diagnosis.h)
