shardfit_test(server SOURCES http_test.cpp serving_test.cpp tool_calls_test.cpp
              LINKS shardfit_api tiny_model CURL::libcurl THREADED)
shardfit_fuzzer(request LINKS shardfit_server byte_model)
shardfit_fuzzer(http LINKS shardfit_server)
