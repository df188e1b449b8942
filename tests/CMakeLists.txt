find_package(GTest REQUIRED)

add_library(test_support STATIC cpp/support/scratch.cpp)
target_include_directories(test_support PUBLIC cpp)
target_link_libraries(test_support PUBLIC shardfit_base GTest::gmock)

add_library(tiny_model STATIC cpp/support/tiny_model.cpp)
target_link_libraries(tiny_model PUBLIC test_support shardfit_model)

# What ctest runs, and of that the tests that start threads, which are the ones for TSan.
add_custom_target(cpp_tests)
add_custom_target(threaded_tests)

# shardfit_test(NAME SOURCES ... LINKS ... [THREADED]) makes bin/NAME_test.
function(shardfit_test name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "THREADED" "" "SOURCES;LINKS")
  add_executable(${name}_test ${arg_SOURCES})
  target_link_libraries(${name}_test PRIVATE ${arg_LINKS} test_support GTest::gmock_main)
  add_test(NAME ${name} COMMAND ${name}_test --gtest_brief=1)
  # A machine's GPUs would otherwise be the default devices.
  set_tests_properties(${name} PROPERTIES ENVIRONMENT CUDA_VISIBLE_DEVICES=)
  add_dependencies(cpp_tests ${name}_test)
  # Optimizing assertions doubles the time of the build and buys nothing.
  target_compile_options(${name}_test PRIVATE -O0 $<$<BOOL:${SHARDFIT_FUZZ}>:-fno-sanitize=fuzzer-no-link>)
  if(arg_THREADED)
    set_tests_properties(${name} PROPERTIES LABELS threaded)
    add_dependencies(threaded_tests ${name}_test)
  endif()
endfunction()

# shardfit_fuzzer(NAME LINKS ...) makes bin/NAME_fuzz from fuzz/NAME_fuzz.cpp. Its test replays the
# seeds in fuzz/seeds/NAME and a fixed number of mutations.
function(shardfit_fuzzer name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "" "LINKS")
  if(NOT SHARDFIT_FUZZ)
    return()
  endif()
  set(corpus ${PROJECT_BINARY_DIR}/corpus/${name})
  file(MAKE_DIRECTORY ${corpus})
  add_executable(${name}_fuzz ${PROJECT_SOURCE_DIR}/tests/fuzz/${name}_fuzz.cpp)
  target_link_libraries(${name}_fuzz PRIVATE ${arg_LINKS})
  target_link_options(${name}_fuzz PRIVATE -fsanitize=fuzzer)
  add_dependencies(cpp_tests ${name}_fuzz)
  add_test(NAME ${name}_fuzz COMMAND ${name}_fuzz -seed=1 -runs=5000 -max_total_time=20 ${corpus}
                                     ${PROJECT_SOURCE_DIR}/tests/fuzz/seeds/${name})
endfunction()

# pytest preloads this into the program.
add_library(kill_points MODULE cpp/support/kill_points.cpp)
set_target_properties(kill_points PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)

add_subdirectory(shim)

# The command line is tested from Python, against the upstream libraries.
list(REMOVE_ITEM SHARDFIT_MODULES cli)
foreach(module IN LISTS SHARDFIT_MODULES)
  add_subdirectory(cpp/${module})
endforeach()
add_subdirectory(cpp/calibration)
add_subdirectory(cpp/cuda)
