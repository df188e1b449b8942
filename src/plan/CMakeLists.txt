shardfit_module(plan
  SOURCES balance.cpp cost.cpp device_map.cpp devices.cpp experts_last.cpp fill.cpp footprint.cpp
          for_transformers.cpp hardware.cpp lending.cpp lifetimes.cpp modules.cpp pack.cpp
          placement.cpp plan_json.cpp planner.cpp search.cpp shortfall.cpp staging.cpp
  USES model
  EXPORTS plan.h)
