shardfit_module(plan
  SOURCES balance.cpp cost.cpp device_map.cpp devices.cpp experts_last.cpp fill.cpp footprint.cpp
          for_transformers.cpp hardware.cpp lending.cpp lifetimes.cpp modules.cpp pack.cpp
          parallelism.cpp placement.cpp plan_json.cpp planner.cpp ranks_json.cpp recount.cpp
          search.cpp seats.cpp shortfall.cpp solvable.cpp solve.cpp staging.cpp team.cpp
          team_search.cpp training.cpp
  USES model
  EXPORTS plan.h)
