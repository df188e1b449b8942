shardfit_module(encoding SOURCES kv_layout.cpp matrix.cpp USES base)
