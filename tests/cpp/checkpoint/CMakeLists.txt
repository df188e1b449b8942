shardfit_test(checkpoint SOURCES checkpoint_test.cpp output_folder_test.cpp stored_weight_test.cpp
              LINKS shardfit_checkpoint)
shardfit_fuzzer(safetensors LINKS shardfit_checkpoint)
shardfit_fuzzer(quantized LINKS shardfit_checkpoint test_support)
shardfit_fuzzer(adapter LINKS shardfit_checkpoint)
