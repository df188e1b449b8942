target_sources(shardfit_device PRIVATE
  cuda_device.cpp driver.cpp fusion.cpp launcher.cpp memory.cpp moe.cpp self_test.cpp stream.cpp)
target_link_libraries(shardfit_device PRIVATE ${CMAKE_DL_LIBS})

include(plugin/Sources.cmake)
set_source_files_properties(driver.cpp TARGET_DIRECTORY shardfit_device
                            PROPERTIES COMPILE_DEFINITIONS ${SHARDFIT_PLUGIN_VERSION})
# This puts the plug-in's folder on the run path of every program that links the library.
target_link_directories(shardfit_device INTERFACE ${PROJECT_BINARY_DIR}/bin)

if(SHARDFIT_CUDA STREQUAL "AUTO")
  find_package(CUDAToolkit 12.0 QUIET)
  if(CUDAToolkit_FOUND AND NOT CMAKE_CUDA_COMPILER)
    # Also outside the PATH. The check fails where nvcc does not accept this C++ compiler.
    set(ENV{CUDACXX} ${CUDAToolkit_NVCC_EXECUTABLE})
    include(CheckLanguage)
    check_language(CUDA)
    if(NOT CMAKE_CUDA_COMPILER)
      message(WARNING "nvcc was found but does not work; building without GPU support")
    endif()
  endif()
  set(SHARDFIT_CUDA ${CMAKE_CUDA_COMPILER})
endif()
if(SHARDFIT_CUDA)
  add_subdirectory(plugin)
endif()
