set(on_shim SHARDFIT_CUDA_PLUGIN=$<TARGET_FILE:cuda_shim> SHARDFIT_NCCL_PLUGIN=$<TARGET_FILE:cuda_shim>
            CUDA_VISIBLE_DEVICES=0,1)

# These pass on any GPU. They run on the shim, and again on the real ones where there are any.
shardfit_test(cuda SOURCES main.cpp model_test.cpp sampling_test.cpp ops_test.cpp
              LINKS op_suite shardfit_api tiny_model)
add_dependencies(cuda_test cuda_shim)
if(TARGET shardfit_cuda)
  add_dependencies(cuda_test shardfit_cuda)
  add_test(NAME cuda_on_gpus COMMAND cuda_test --gtest_brief=1)
  set_tests_properties(cuda_on_gpus PROPERTIES SKIP_RETURN_CODE 77)
endif()

# These look inside the shim, or make it fail.
shardfit_test(cuda_shim SOURCES faults_test.cpp nccl_test.cpp shim_test.cpp
              LINKS shardfit_api tiny_model cuda_shim)
set_tests_properties(cuda cuda_shim PROPERTIES ENVIRONMENT "${on_shim}")
# The longest starts first.
set_tests_properties(cuda PROPERTIES COST 100)
