shardfit_module(compress
  SOURCES compress.cpp compression_spec.cpp inspect.cpp selection.cpp
          calibration/activation_store.cpp calibration/blas.cpp calibration/block_weights.cpp
          calibration/calibration_plan.cpp calibration/calibrator.cpp calibration/full_model.cpp
          calibration/hessian.cpp calibration/layer_compressor.cpp calibration/lm_head_hessian.cpp
          calibration/mixed_precision.cpp calibration/moe.cpp calibration/one_shot.cpp
          calibration/pass.cpp calibration/quant_grid.cpp calibration/replay.cpp
          calibration/samples.cpp calibration/smoothing_source.cpp calibration/solver.cpp
          calibration/statistics.cpp calibration/subgraph.cpp
          output/compatibility.cpp output/compressed_writer.cpp output/output_config.cpp
          output/report_json.cpp recipe/config_groups.cpp recipe/layer_recipe.cpp recipe/reader.cpp
          recipe/recipe.cpp recipe/yaml.cpp rtn/tensor_converter.cpp
  USES train
  LINKS PkgConfig::yaml ${CMAKE_DL_LIBS}
  EXPORTS compress.h inspect.h)
target_include_directories(shardfit_compress SYSTEM PRIVATE ${openblas_INCLUDE_DIRS})
# At -O2, GCC leaves loops of unknown length scalar.
target_compile_options(shardfit_compress PRIVATE -ftree-vectorize)
