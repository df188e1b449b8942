add_library(step_table OBJECT rank_table_test.cpp step_table_test.cpp training_table_test.cpp)
target_link_libraries(step_table PUBLIC shardfit_device GTest::gtest)
target_compile_options(step_table PRIVATE -O0)

shardfit_test(device
              SOURCES cpu_experts_test.cpp cpu_steps_test.cpp device_test.cpp quantized_steps_test.cpp
              LINKS step_table THREADED)
