shardfit_module(quant
  SOURCES kv_layout.cpp matrix.cpp quantize.cpp scheme.cpp
  USES base
  LINKS hwy::hwy)
# Fused multiply-adds would make the codes depend on the CPU.
set_source_files_properties(quantize.cpp PROPERTIES
  COMPILE_OPTIONS "-ffp-contract=off;-ftree-vectorize")
