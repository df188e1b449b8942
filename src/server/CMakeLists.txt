shardfit_module(server
  SOURCES access.cpp answer.cpp connection.cpp http.cpp lazy_text.cpp memory.cpp metrics.cpp
          order.cpp request_reader.cpp service.cpp tool_calls.cpp wire.cpp
  USES engine
  LINKS Boost::headers OpenSSL::Crypto
  EXPORTS server.h)
# Asio and Beast take longer to compile than all the rest, and these files rarely change.
set_source_files_properties(connection.cpp http.cpp request_reader.cpp
  PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
