target_sources(shardfit_text PRIVATE
  csv_rows.cpp dataset.cpp json_rows.cpp markup.cpp message_forms.cpp messages.cpp prompt_encoder.cpp
  reasoning.cpp row.cpp text_file.cpp token_rows.cpp transcript.cpp turns.cpp)
