shardfit_module(fault_injection SOURCES injector.cpp faulty_device.cpp faulty_communicator.cpp script.cpp USES runtime)
