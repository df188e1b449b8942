shardfit_module(train
  SOURCES dataset.cpp finetune.cpp float_weight_reader.cpp optimizer_state.cpp schedule.cpp
          trainer.cpp lowering/attention_backward.cpp lowering/moe_backward.cpp
          lowering/tape_lowering.cpp output/adapter_base.cpp output/checkpoint_series.cpp
          output/checkpoints.cpp output/dense_writer.cpp output/end_tokens.cpp output/merge.cpp
  USES engine
  EXPORTS finetune.h)
# At -O2, GCC leaves loops of unknown length scalar.
target_compile_options(shardfit_train PRIVATE -ftree-vectorize)
