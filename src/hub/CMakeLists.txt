shardfit_module(hub
  SOURCES cache.cpp checksum.cpp client.cpp download.cpp http.cpp hub_source.cpp names.cpp
          response.cpp settings.cpp source.cpp
  USES base
  LINKS Boost::headers CURL::libcurl OpenSSL::Crypto)
set_source_files_properties(http.cpp PROPERTIES
  COMPILE_DEFINITIONS SHARDFIT_VERSION="${PROJECT_VERSION}")
