shardfit_test(plan SOURCES planner_test.cpp property_test.cpp team_test.cpp
              LINKS shardfit_plan tiny_model)
shardfit_fuzzer(plan LINKS shardfit_plan tiny_model)
