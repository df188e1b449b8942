# `cmake --install`: the program, the plug-ins, and the modules as one shared library, so that its
# users need none of our dependencies' headers.
include(CMakePackageConfigHelpers)
include(GNUInstallDirs)

add_library(shardfit_shared SHARED)
foreach(module IN LISTS SHARDFIT_MODULES)
  if(NOT module STREQUAL "cli")
    target_sources(shardfit_shared PRIVATE $<TARGET_OBJECTS:shardfit_${module}>)
  endif()
endforeach()
target_link_libraries(shardfit_shared PRIVATE shardfit_api)
target_compile_features(shardfit_shared PUBLIC cxx_std_20)
set_target_properties(shardfit_shared PROPERTIES
  OUTPUT_NAME shardfit EXPORT_NAME shardfit INSTALL_RPATH $ORIGIN/shardfit
  VERSION ${PROJECT_VERSION} SOVERSION ${PROJECT_VERSION})

file(RELATIVE_PATH libraries ${CMAKE_INSTALL_FULL_BINDIR} ${CMAKE_INSTALL_FULL_LIBDIR})
set_target_properties(shardfit PROPERTIES INSTALL_RPATH $ORIGIN/${libraries}/shardfit)

install(TARGETS shardfit)
install(TARGETS shardfit_shared EXPORT package INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
shardfit_install_plugins(${CMAKE_INSTALL_LIBDIR}/shardfit)
install(DIRECTORY include/shardfit TYPE INCLUDE)
install(FILES LICENSE TYPE DOC)

set(package ${CMAKE_INSTALL_LIBDIR}/cmake/shardfit)
install(EXPORT package NAMESPACE shardfit:: FILE shardfitConfig.cmake DESTINATION ${package})
write_basic_package_version_file(shardfitConfigVersion.cmake COMPATIBILITY AnyNewerVersion)
install(FILES ${PROJECT_BINARY_DIR}/shardfitConfigVersion.cmake DESTINATION ${package})
