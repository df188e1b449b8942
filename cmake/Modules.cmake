# shardfit_module(NAME SOURCES ... [USES modules] [LINKS libraries] [EXPORTS public headers])
#
# `src` and `include` are on no include path. Each module gets a folder of links to its own headers
# and to the public headers that it owns, so including a module that is not in USES fails to compile.
function(shardfit_module name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "" "SOURCES;USES;LINKS;EXPORTS")
  set(visible ${PROJECT_BINARY_DIR}/modules/${name})
  file(MAKE_DIRECTORY ${visible}/shardfit)
  file(CREATE_LINK ${CMAKE_CURRENT_SOURCE_DIR} ${visible}/${name} SYMBOLIC)
  foreach(header IN LISTS arg_EXPORTS)
    file(CREATE_LINK ${PROJECT_SOURCE_DIR}/include/shardfit/${header} ${visible}/shardfit/${header}
         SYMBOLIC)
  endforeach()

  list(TRANSFORM arg_USES PREPEND shardfit_)
  add_library(shardfit_${name} STATIC ${arg_SOURCES})
  target_include_directories(shardfit_${name} PUBLIC ${visible})
  target_link_libraries(shardfit_${name} PUBLIC ${arg_USES} PRIVATE ${arg_LINKS})
endfunction()

# Installs the plug-ins that were built.
function(shardfit_install_plugins folder)
  foreach(plugin shardfit_cuda shardfit_mpi shardfit_nccl)
    if(TARGET ${plugin})
      set_target_properties(${plugin} PROPERTIES INSTALL_RPATH_USE_LINK_PATH ON)
      install(TARGETS ${plugin} DESTINATION ${folder})
    endif()
  endforeach()
endfunction()
