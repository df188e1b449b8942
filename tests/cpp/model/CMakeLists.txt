shardfit_test(model SOURCES model_test.cpp shares_test.cpp LINKS tiny_model)
