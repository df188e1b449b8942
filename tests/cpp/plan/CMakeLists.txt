shardfit_test(plan SOURCES planner_test.cpp property_test.cpp parallel_test.cpp
                           shared_budgets_test.cpp
              LINKS shardfit_plan tiny_model)
shardfit_fuzzer(plan LINKS shardfit_plan tiny_model)
