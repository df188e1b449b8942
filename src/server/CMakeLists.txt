shardfit_module(server
  SOURCES answer.cpp http.cpp metrics.cpp order.cpp service.cpp tool_calls.cpp wire.cpp
  USES engine
  LINKS Boost::headers OpenSSL::Crypto)
# Beast takes longer to compile than all the rest, and rarely changes.
set_source_files_properties(http.cpp PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
