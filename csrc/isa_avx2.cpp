#if defined(__x86_64__)
#include <immintrin.h>

#include "kernels.h"

#pragma GCC target("avx2,fma,f16c")
#define ISA_AVX2

namespace ascend_spec::avx2 {
constexpr const char* kName = "avx2";
constexpr int kLanes = 8, kRegisters = 16;
#include "kernel_set.h"
}  // namespace ascend_spec::avx2
#endif
