shardfit_test(model SOURCES autograd_test.cpp model_test.cpp shard_test.cpp subgraph_test.cpp
              LINKS tiny_model)
