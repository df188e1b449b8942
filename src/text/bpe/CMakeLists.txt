target_sources(shardfit_text PRIVATE
  added_tokens.cpp bpe_model.cpp components.cpp normal_form.cpp oniguruma.cpp pattern.cpp pipeline.cpp
  recent_characters.cpp stage.cpp tokenizer.cpp tokenizer_config.cpp unicode.cpp)
