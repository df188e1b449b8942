shardfit_test(compress SOURCES pieces_test.cpp yaml_test.cpp LINKS shardfit_compress THREADED)
shardfit_fuzzer(recipe LINKS shardfit_compress)
