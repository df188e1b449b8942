shardfit_test(quant SOURCES encoding_test.cpp LINKS shardfit_quant)
shardfit_test(quantize SOURCES quantize_test.cpp LINKS shardfit_quant hwy::hwy THREADED)
