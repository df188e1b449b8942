shardfit_test(encoding SOURCES encoding_test.cpp LINKS shardfit_encoding)
shardfit_test(quantize SOURCES quantize_test.cpp LINKS shardfit_encoding hwy::hwy THREADED)
