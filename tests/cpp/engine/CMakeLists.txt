shardfit_test(engine SOURCES sampling_test.cpp scheduler_test.cpp LINKS shardfit_engine)
shardfit_fuzzer(config LINKS shardfit_engine)
