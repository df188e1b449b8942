shardfit_module(plan
  SOURCES devices.cpp execution_plan.cpp hardware.cpp options.cpp peak_memory.cpp placement.cpp
          planner.cpp shared_budgets.cpp memory/lifetimes.cpp memory/memory_profile.cpp
          memory/staging.cpp memory/training.cpp parallel/parallel_plan.cpp
          parallel/parallel_search.cpp parallel/rank_resources.cpp report/module_placements.cpp
          report/plan_json.cpp report/shortfall.cpp search/balance.cpp search/cost_model.cpp
          search/device_map.cpp search/experts_last.cpp search/fill.cpp search/for_transformers.cpp
          search/generation.cpp search/host_streaming.cpp search/pack.cpp search/search.cpp
          search/solve.cpp
  USES model
  EXPORTS plan.h speculation.h)
