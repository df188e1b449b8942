shardfit_test(compress SOURCES yaml_test.cpp LINKS shardfit_compress)
shardfit_fuzzer(recipe LINKS shardfit_compress)
