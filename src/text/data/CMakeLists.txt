target_sources(shardfit_text PRIVATE codec.cpp)
