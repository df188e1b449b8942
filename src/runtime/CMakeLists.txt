shardfit_module(runtime
  SOURCES arena.cpp device_set.cpp direct_reader.cpp executor.cpp expert_stream.cpp
          forward_batch.cpp kernel_use.cpp kv_pool.cpp lower_node.cpp lowering.cpp open_devices.cpp
          page_allocator.cpp ranks.cpp read_ahead.cpp spill_file.cpp weight_loader.cpp
          weight_store.cpp
          guard/canary.cpp guard/checked_communicator.cpp guard/checked_copier.cpp
  USES plan distributed)
