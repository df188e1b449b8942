shardfit_module(cli
  SOURCES arguments.cpp chat.cpp commands.cpp console.cpp diagnosis_commands.cpp failure.cpp
          interrupt.cpp invocation.cpp output_file.cpp plan_page.cpp plan_view.cpp
          training_commands.cpp weight_commands.cpp
  USES api
  LINKS CLI11::CLI11)
target_compile_definitions(shardfit_cli PRIVATE SHARDFIT_VERSION="${PROJECT_VERSION}")

add_executable(shardfit main.cpp)
target_link_libraries(shardfit PRIVATE shardfit_cli)
if(TARGET shardfit_cuda)
  add_dependencies(shardfit shardfit_cuda)
endif()
