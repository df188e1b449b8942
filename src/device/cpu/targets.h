// The instruction sets for which Highway compiles the CPU kernels.
#pragma once

// The kernels need vectors of at least 128 bits, with a length that is known at compile time.
#ifndef SHARDFIT_TARGETS
#define SHARDFIT_TARGETS (HWY_AVX3 | HWY_AVX2 | HWY_SSE4 | HWY_NEON)
#endif
#define HWY_DISABLED_TARGETS (~(SHARDFIT_TARGETS | HWY_EMU128 | HWY_SCALAR))
