set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)

# Most of a file's time goes to the libraries' headers, so a target's files are compiled together.
option(CMAKE_UNITY_BUILD "Compile the files of each target together" ON)
set(CMAKE_UNITY_BUILD_BATCH_SIZE 0)

find_program(CCACHE ccache)
if(CCACHE AND NOT CMAKE_CXX_COMPILER_LAUNCHER)
  # Relative paths let every checkout share one cache.
  set(CMAKE_CXX_COMPILER_LAUNCHER
      ${CMAKE_COMMAND} -E env CCACHE_BASEDIR=${PROJECT_SOURCE_DIR} CCACHE_NOHASHDIR=1 ${CCACHE})
endif()

add_compile_options(-Wall -Wextra -Wshadow -Wno-missing-field-initializers
                    -fno-semantic-interposition)
if(SHARDFIT_WERROR)
  add_compile_options(-Werror)
endif()
if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU")
  # It takes each file of a unity build for a header.
  add_compile_options($<$<COMPILE_LANGUAGE:CXX>:-Wno-subobject-linkage>)
endif()
if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU" AND CMAKE_CXX_COMPILER_VERSION VERSION_LESS 13)
  # GCC 12 reports these falsely inside std::string and std::variant.
  add_compile_options(-Wno-restrict -Wno-maybe-uninitialized)
endif()
# What lets the compiler make vectors of loops that are marked `omp simd`. It changes no result.
set(SHARDFIT_SIMD_LOOPS -fopenmp-simd -fno-trapping-math -fno-math-errno
                        $<$<CXX_COMPILER_ID:Clang>:-Wno-pass-failed>)
if(SHARDFIT_SANITIZE)
  add_compile_options(-fsanitize=${SHARDFIT_SANITIZE} -fno-sanitize-recover=all
                      -fno-omit-frame-pointer)
  add_compile_definitions(_GLIBCXX_ASSERTIONS)
  add_link_options(-fsanitize=${SHARDFIT_SANITIZE})
endif()
if(SHARDFIT_SANITIZE MATCHES address AND CMAKE_CXX_COMPILER_ID STREQUAL "Clang")
  # Inlined checks take longer to compile than they save in the tests.
  add_compile_options(-fsanitize-address-outline-instrumentation)
  # These checks make a kernel five times slower to compile. ASan still checks each of its accesses.
  set(SHARDFIT_KERNEL_SANITIZE -fno-sanitize=null,object-size,pointer-overflow
                               -fno-sanitize-address-use-after-scope)
endif()
if(SHARDFIT_FUZZ)
  add_compile_options(-fsanitize=fuzzer-no-link)
endif()
