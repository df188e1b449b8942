shardfit_test(model SOURCES model_test.cpp shard_test.cpp LINKS tiny_model)
