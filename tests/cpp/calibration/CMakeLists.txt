shardfit_test(calibration SOURCES solver_test.cpp LINKS shardfit_compress THREADED)
