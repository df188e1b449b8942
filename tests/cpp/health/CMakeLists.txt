shardfit_test(health SOURCES fault_injection_test.cpp supervisor_test.cpp LINKS shardfit_api tiny_model THREADED)
