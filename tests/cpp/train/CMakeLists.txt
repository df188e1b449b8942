shardfit_test(train SOURCES training_test.cpp LINKS shardfit_api tiny_model THREADED)
