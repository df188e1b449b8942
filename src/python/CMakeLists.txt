# The binary parts of the Python package. pip builds this folder, through scikit-build-core.
find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module ${SKBUILD_SABI_COMPONENT})
find_package(nanobind CONFIG REQUIRED)

# nanobind's own files are written neither for a unity build nor for our warnings.
set(CMAKE_UNITY_BUILD OFF)
get_directory_property(our_options COMPILE_OPTIONS)
set_directory_properties(PROPERTIES COMPILE_OPTIONS "")
nanobind_add_module(_core STABLE_ABI NB_SUPPRESS_WARNINGS core.cpp)
target_compile_options(_core PRIVATE ${our_options})
target_link_libraries(_core PRIVATE shardfit_cli)
# Other packages in the process bring their own fmt and Boost.
target_link_options(_core PRIVATE LINKER:--exclude-libs,ALL)

set_target_properties(_core shardfit PROPERTIES INSTALL_RPATH $ORIGIN/lib)
install(TARGETS _core shardfit DESTINATION shardfit)
shardfit_install_plugins(shardfit/lib)

# OpenBLAS is loaded with dlopen, so auditwheel would not see that it is needed.
find_library(OPENBLAS_LIBRARY openblas HINTS ${openblas_LIBRARY_DIRS} REQUIRED)
file(REAL_PATH ${OPENBLAS_LIBRARY} openblas)
install(PROGRAMS ${openblas} DESTINATION shardfit/lib RENAME libopenblas.so.0)
