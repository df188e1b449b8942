shardfit_module(text
  USES base
  LINKS simdjson::simdjson PkgConfig::pcre2 PkgConfig::utf8proc ${CSV_LIBRARY})
add_subdirectory(bpe)
add_subdirectory(jinja)
add_subdirectory(data)
