#pragma once

// The kernels need vectors whose length is known when they are compiled, and at least 128 bits.
#ifndef SHARDFIT_TARGETS
#define SHARDFIT_TARGETS (HWY_AVX3 | HWY_AVX2 | HWY_SSE4 | HWY_NEON)
#endif
#define HWY_DISABLED_TARGETS (~(SHARDFIT_TARGETS | HWY_EMU128 | HWY_SCALAR))
