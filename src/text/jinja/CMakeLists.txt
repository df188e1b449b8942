target_sources(shardfit_text PRIVATE
  builtins.cpp chat_template.cpp filters.cpp interpreter.cpp lexer.cpp methods.cpp operators.cpp
  parser.cpp print.cpp sandbox.cpp scope.cpp sequence_filters.cpp unicode.cpp value.cpp)
