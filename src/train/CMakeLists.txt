shardfit_module(train
  SOURCES adapter_base.cpp attention_gradient.cpp checkpoint_series.cpp checkpoints.cpp
          dense_writer.cpp end_tokens.cpp examples.cpp experts_gradient.cpp finetune.cpp learned.cpp
          merge.cpp moves.cpp retention.cpp schedule.cpp site.cpp stored_floats.cpp teacher.cpp
          trainer.cpp
  USES engine
  EXPORTS finetune.h)
# At -O2, GCC leaves loops of unknown length scalar.
target_compile_options(shardfit_train PRIVATE -ftree-vectorize)
