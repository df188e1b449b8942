shardfit_module(model
  SOURCES families/deepseek_v3.cpp families/family.cpp families/gemma2.cpp families/gemma3_text.cpp
          families/gemma4_text.cpp families/gpt2.cpp families/gpt_neox.cpp families/gpt_oss.cpp
          families/llama.cpp families/mistral.cpp families/mixtral.cpp families/model_config.cpp
          families/phi3.cpp families/qwen2.cpp families/qwen3.cpp families/qwen3_5.cpp
          families/qwen3_moe.cpp generic/generic_graph.cpp generic/hf_config.cpp
          generic/loaded_names.cpp generic/outline.cpp
          graph/dataflow.cpp graph/graph_builder.cpp graph/parameter_binder.cpp
          graph/tensor_finder.cpp graph/tensor_names.cpp layers/attention.cpp layers/decoder.cpp
          layers/feed_forward.cpp layers/gated_delta_net.cpp layers/mla.cpp layers/rotary.cpp
          passes/autograd.cpp passes/fuse.cpp passes/lora.cpp passes/partition.cpp
          passes/quantize.cpp passes/shard.cpp passes/subgraph.cpp passes/substitute.cpp
          passes/tp_plan.cpp
  USES checkpoint)
