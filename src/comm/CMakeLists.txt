shardfit_module(comm
  SOURCES failure.cpp link.cpp threads.cpp transport.cpp mpi/processes.cpp mpi/watch.cpp
          nccl/link.cpp
  USES device
  LINKS ${CMAKE_DL_LIBS})

# The program and a plug-in must agree on the plug-in ABI, so its header's digest is the version.
function(version_seam name user)
  file(SHA256 ${CMAKE_CURRENT_SOURCE_DIR}/${name}/seam.h digest)
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${name}/seam.h)
  set_source_files_properties(${name}/${user} ${name}/plugin.cpp PROPERTIES
    COMPILE_DEFINITIONS SHARDFIT_SEAM_VERSION="${digest}")
endfunction()
version_seam(mpi processes.cpp)
version_seam(nccl link.cpp)

function(add_plugin name)
  add_library(shardfit_${name} MODULE ${name}/plugin.cpp)
  target_link_libraries(shardfit_${name} PRIVATE ${ARGN})
  set_target_properties(shardfit_${name} PROPERTIES
    CXX_VISIBILITY_PRESET hidden LIBRARY_OUTPUT_DIRECTORY ${CMAKE_RUNTIME_OUTPUT_DIRECTORY})
  add_dependencies(shardfit_comm shardfit_${name})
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
