shardfit_module(calibrate
  SOURCES blas.cpp block.cpp block_weights.cpp experts.cpp fit.cpp grid.cpp head_metric.cpp
          hessian.cpp leg_model.cpp legs.cpp needs.cpp one_shot.cpp pass.cpp producer.cpp replay.cpp
          samples.cpp segment.cpp solver.cpp spool.cpp statistics.cpp treat.cpp whole_runs.cpp
  USES compress engine
  LINKS ${CMAKE_DL_LIBS})
target_include_directories(shardfit_calibrate SYSTEM PRIVATE ${openblas_INCLUDE_DIRS})
# At -O2, GCC leaves loops of unknown length scalar.
target_compile_options(shardfit_calibrate PRIVATE -ftree-vectorize)
