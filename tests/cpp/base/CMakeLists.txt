shardfit_test(base THREADED
  SOURCES cgroup_test.cpp file_test.cpp json_test.cpp size_test.cpp strings_test.cpp
          thread_pool_test.cpp
  LINKS shardfit_base)
shardfit_fuzzer(json LINKS shardfit_base)
shardfit_fuzzer(size LINKS shardfit_base)
