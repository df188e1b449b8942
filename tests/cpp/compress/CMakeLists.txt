shardfit_test(compress SOURCES output_folder_test.cpp pieces_test.cpp LINKS shardfit_compress THREADED)
shardfit_fuzzer(recipe LINKS shardfit_compress)
