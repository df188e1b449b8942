add_library(op_suite OBJECT sharded_ops_test.cpp forward_ops_test.cpp training_ops_test.cpp)
target_link_libraries(op_suite PUBLIC shardfit_device GTest::gtest)
target_compile_options(op_suite PRIVATE -O0)

shardfit_test(device
              SOURCES cpu_moe_test.cpp cpu_ops_test.cpp device_test.cpp quantized_ops_test.cpp
              LINKS op_suite THREADED)
