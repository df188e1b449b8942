shardfit_test(checkpoint SOURCES checkpoint_test.cpp output_folder_test.cpp resume_state_test.cpp
              row_blocks_test.cpp stored_weight_test.cpp LINKS shardfit_checkpoint THREADED)
shardfit_fuzzer(safetensors LINKS shardfit_checkpoint)
shardfit_fuzzer(quantized LINKS shardfit_checkpoint test_support)
shardfit_fuzzer(adapter LINKS shardfit_checkpoint)
