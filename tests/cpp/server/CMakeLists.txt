shardfit_test(server SOURCES serving_test.cpp tool_calls_test.cpp
              LINKS shardfit_api tiny_model CURL::libcurl THREADED)
shardfit_fuzzer(request LINKS shardfit_server byte_model)
