shardfit_module(drill SOURCES drill.cpp faulty_device.cpp faulty_link.cpp script.cpp USES runtime)
