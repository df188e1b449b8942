shardfit_test(template SOURCES chat_template_test.cpp template_test.cpp LINKS shardfit_text)
shardfit_fuzzer(template LINKS shardfit_text)

add_executable(template_driver template_driver.cpp)
target_link_libraries(template_driver PRIVATE shardfit_text)
