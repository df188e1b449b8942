shardfit_test(calibrate SOURCES leg_model_test.cpp solver_test.cpp LINKS shardfit_calibrate THREADED)
