shardfit_test(runtime SOURCES direct_reader_test.cpp executor_test.cpp kv_pool_test.cpp
              LINKS shardfit_runtime tiny_model THREADED)
