shardfit_test(comm SOURCES threads_test.cpp LINKS shardfit_comm THREADED)
