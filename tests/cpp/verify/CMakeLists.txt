shardfit_test(verify SOURCES drills_test.cpp supervisor_test.cpp LINKS shardfit_api tiny_model THREADED)
