shardfit_module(base
  SOURCES cgroup.cpp error.cpp faults.cpp file.cpp json.cpp json_field.cpp python_json.cpp
          remove_on_signal.cpp size.cpp strings.cpp thread_pool.cpp topology.cpp
  LINKS nlohmann_json::nlohmann_json simdjson::simdjson PkgConfig::hwloc
  EXPORTS error.h fault.h reporter.h size.h)
target_link_libraries(shardfit_base PUBLIC fmt::fmt Threads::Threads)
target_compile_features(shardfit_base PUBLIC cxx_std_20)
