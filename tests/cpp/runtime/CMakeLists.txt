shardfit_test(runtime SOURCES executor_test.cpp sequences_test.cpp LINKS shardfit_runtime tiny_model
              THREADED)
