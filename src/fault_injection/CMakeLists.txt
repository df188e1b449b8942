shardfit_module(fault_injection SOURCES injector.cpp script.cpp USES runtime)
