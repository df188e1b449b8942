shardfit_module(model
  SOURCES decoder.cpp family.cpp fusion.cpp parameters.cpp passes.cpp rotary.cpp spec.cpp
          families/llama.cpp families/mistral.cpp families/qwen2.cpp families/qwen3.cpp
  USES checkpoint)
