shardfit_test(runtime SOURCES executor_test.cpp kv_slots_test.cpp LINKS shardfit_runtime tiny_model
              THREADED)
