// Compiles the kernels for 128-bit vectors: NEON on Arm, and SSE2 on x86-64.
#include "kernels.h"

// Tests set this to 16, to run AVX-512's shapes on any processor.
#ifndef PORTABLE_LANES
#define PORTABLE_LANES 4
#endif

namespace ascend_spec::portable {
constexpr const char* kName = "portable";
constexpr int kLanes = PORTABLE_LANES;
#if defined(__aarch64__) || PORTABLE_LANES > 4
constexpr int kRegisters = 32;
#else
constexpr int kRegisters = 16;
#endif
#include "kernel_set.h"
}  // namespace ascend_spec::portable
