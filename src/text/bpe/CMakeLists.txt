target_sources(shardfit_text PRIVATE
  added_tokens.cpp components.cpp decoding_stages.cpp encoding_stages.cpp bpe_model.cpp
  normal_form.cpp oniguruma.cpp pattern.cpp pipeline.cpp recent_characters.cpp stage.cpp
  tokenizer.cpp tokenizer_config.cpp unicode.cpp vocabulary.cpp)
