shardfit_test(device SOURCES device_test.cpp quantized_steps_test.cpp step_table_test.cpp
              LINKS shardfit_device THREADED)
