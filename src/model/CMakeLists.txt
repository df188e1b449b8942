shardfit_module(model
  SOURCES adapters.cpp decoder.cpp family.cpp fusion.cpp parameters.cpp passes.cpp rotary.cpp spec.cpp
          shard.cpp shares.cpp tape.cpp tensor_finder.cpp tensor_names.cpp tp_plan.cpp
          families/gemma2.cpp families/gemma3_text.cpp families/gpt2.cpp families/gpt_oss.cpp
          families/llama.cpp families/mistral.cpp families/mixtral.cpp families/phi3.cpp
          families/qwen2.cpp families/qwen3.cpp families/qwen3_moe.cpp
          sketch.cpp sketch_config.cpp sketch_names.cpp sketch_outline.cpp sketch_weights.cpp
  USES checkpoint)
