add_library(byte_model STATIC byte_model.cpp)
target_include_directories(byte_model PUBLIC .)
target_link_libraries(byte_model PUBLIC shardfit_text test_support)

shardfit_test(data SOURCES prompt_encoder_test.cpp dataset_test.cpp row_test.cpp LINKS byte_model)
shardfit_fuzzer(rows LINKS byte_model)
shardfit_fuzzer(dataset LINKS byte_model)

add_executable(data_driver data_driver.cpp)
target_link_libraries(data_driver PRIVATE shardfit_text)
