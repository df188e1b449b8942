shardfit_module(model
  SOURCES adapters.cpp decoder.cpp family.cpp feed_forward.cpp flow.cpp fusion.cpp parameters.cpp
          passes.cpp rotary.cpp shard.cpp shares.cpp sketch.cpp sketch_config.cpp sketch_names.cpp
          sketch_outline.cpp sketch_weights.cpp spec.cpp step_writer.cpp tape.cpp tensor_finder.cpp
          tensor_names.cpp tp_plan.cpp families/deepseek_v3.cpp families/gemma2.cpp
          families/gemma3_text.cpp families/gemma4_text.cpp families/gpt2.cpp families/gpt_oss.cpp
          families/llama.cpp families/mistral.cpp families/mixtral.cpp families/phi3.cpp
          families/qwen2.cpp families/qwen3.cpp families/qwen3_5.cpp families/qwen3_moe.cpp
          mixers/attention.cpp mixers/delta_net.cpp mixers/latent_attention.cpp
  USES checkpoint)
