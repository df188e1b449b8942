# What the plug-in is built from, by nvcc or by the tests' shim.
get_filename_component(shardfit_root ${CMAKE_CURRENT_LIST_DIR}/../../../.. ABSOLUTE)
set(SHARDFIT_PLUGIN_INCLUDES ${shardfit_root}/src)
set(SHARDFIT_PLUGIN_SOURCES
    attention.cu moe.cu per_head_matmul.cu memory.cu gemv.cu recurrence.cu fake_quant.cu rowwise.cu
    rowwise_formulas.cu runtime.cpp sampling.cu store_kv.cu gemm_support.cu)
list(TRANSFORM SHARDFIT_PLUGIN_SOURCES PREPEND ${CMAKE_CURRENT_LIST_DIR}/)

# The program and the plug-in must agree on these headers, so their digest is the version.
set(digests "")
foreach(header base/numeric.h device/checksum.h device/cuda/calls.h device/cuda/runtime.h
               device/ops.h device/region.h device/rowwise_ops.h device/sampling.h
               quant/gpu_workspace.h quant/kv_layout.h quant/matrix.h quant/moe_shape.h
               quant/op_params.h quant/training_shapes.h)
  file(SHA256 ${shardfit_root}/src/${header} digest)
  string(APPEND digests ${digest})
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${shardfit_root}/src/${header})
endforeach()
string(SHA256 digests "${digests}")
set(SHARDFIT_PLUGIN_VERSION SHARDFIT_PLUGIN_VERSION="${digests}")
