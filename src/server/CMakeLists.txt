shardfit_module(server
  SOURCES access_policy.cpp completion_request.cpp connection.cpp http.cpp lazy_text.cpp memory.cpp
          metrics.cpp openai_json.cpp request_reader.cpp response_stream.cpp service.cpp
          tool_calls.cpp
  USES engine
  LINKS Boost::headers OpenSSL::Crypto
  EXPORTS server.h)
# Asio and Beast take longer to compile than all the rest, and these files rarely change.
set_source_files_properties(connection.cpp http.cpp request_reader.cpp
  PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
