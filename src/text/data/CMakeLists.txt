target_sources(shardfit_text PRIVATE
  transcript.cpp prompt_encoder.cpp csv_rows.cpp dataset.cpp json_rows.cpp markup.cpp message_forms.cpp
  messages.cpp reasoning.cpp row.cpp samples.cpp text_file.cpp token_rows.cpp turn_end.cpp turns.cpp)
