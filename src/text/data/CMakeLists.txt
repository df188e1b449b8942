target_sources(shardfit_text PRIVATE
  answers.cpp codec.cpp csv_rows.cpp dataset.cpp json_rows.cpp row.cpp text_file.cpp)
