shardfit_test(drill SOURCES script_test.cpp LINKS shardfit_drill)
shardfit_fuzzer(drill LINKS shardfit_drill)
