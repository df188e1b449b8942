namespace shardfit::text {}
