shardfit_test(compress SOURCES row_blocks_test.cpp yaml_test.cpp LINKS shardfit_compress THREADED)
shardfit_fuzzer(recipe LINKS shardfit_compress)
