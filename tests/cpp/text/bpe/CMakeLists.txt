shardfit_test(tokenizer SOURCES tokenizer_test.cpp LINKS shardfit_text THREADED)
shardfit_fuzzer(tokenizer LINKS shardfit_text)

add_executable(tokenizer_driver driver.cpp)
target_link_libraries(tokenizer_driver PRIVATE shardfit_text)
