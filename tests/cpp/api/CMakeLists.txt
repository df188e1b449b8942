shardfit_test(api SOURCES model_test.cpp LINKS shardfit_api tiny_model)
shardfit_test(ranks SOURCES ranks_test.cpp LINKS shardfit_api tiny_model THREADED)

# These watch the allocator and resident memory, both of which a sanitizer takes over.
if(NOT SHARDFIT_SANITIZE)
  shardfit_test(memory SOURCES memory_test.cpp LINKS shardfit_api tiny_model)
endif()
