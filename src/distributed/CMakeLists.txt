shardfit_module(distributed
  SOURCES communicator.cpp failure.cpp thread_transport.cpp transport.cpp mpi/heartbeat.cpp
          mpi/mpi_transport.cpp nccl/nccl_communicator.cpp
  USES device
  LINKS ${CMAKE_DL_LIBS})

# The program and a plug-in must agree on the plug-in ABI, so its header's digest is the version.
function(version_abi name user)
  file(SHA256 ${CMAKE_CURRENT_SOURCE_DIR}/${name}/abi.h digest)
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${name}/abi.h)
  set_source_files_properties(${name}/${user} ${name}/plugin.cpp PROPERTIES
    COMPILE_DEFINITIONS SHARDFIT_ABI_VERSION="${digest}")
endfunction()
version_abi(mpi mpi_transport.cpp)
version_abi(nccl nccl_communicator.cpp)

function(add_plugin name)
  add_library(shardfit_${name} MODULE ${name}/plugin.cpp)
  target_link_libraries(shardfit_${name} PRIVATE ${ARGN})
  set_target_properties(shardfit_${name} PROPERTIES
    CXX_VISIBILITY_PRESET hidden LIBRARY_OUTPUT_DIRECTORY ${CMAKE_RUNTIME_OUTPUT_DIRECTORY})
  add_dependencies(shardfit_distributed shardfit_${name})
endfunction()

set(MPI_CXX_SKIP_MPICXX ON)
find_package(MPI COMPONENTS CXX)
if(MPI_FOUND)
  add_plugin(mpi MPI::MPI_CXX)
endif()

if(TARGET shardfit_cuda)
  find_package(CUDAToolkit REQUIRED)
  find_path(NCCL_INCLUDE_DIR nccl.h HINTS ${CUDAToolkit_INCLUDE_DIRS})
  find_library(NCCL_LIBRARY nccl HINTS ${CUDAToolkit_LIBRARY_DIR})
  if(NCCL_INCLUDE_DIR AND NCCL_LIBRARY)
    add_plugin(nccl ${NCCL_LIBRARY} CUDA::toolkit)
    target_include_directories(shardfit_nccl SYSTEM PRIVATE ${NCCL_INCLUDE_DIR})
  endif()
endif()
