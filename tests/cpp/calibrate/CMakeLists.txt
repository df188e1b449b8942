shardfit_test(calibrate SOURCES solver_test.cpp LINKS shardfit_calibrate THREADED)
