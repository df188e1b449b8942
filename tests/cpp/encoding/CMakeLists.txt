shardfit_test(encoding SOURCES encoding_test.cpp LINKS shardfit_encoding)
