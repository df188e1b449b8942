add_executable(hub_driver hub_driver.cpp)
target_link_libraries(hub_driver PRIVATE shardfit_hub)

shardfit_test(hub SOURCES parsers_test.cpp settings_test.cpp source_test.cpp LINKS shardfit_hub)
shardfit_fuzzer(hub LINKS shardfit_hub)
