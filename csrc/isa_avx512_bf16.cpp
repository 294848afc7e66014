#if defined(__x86_64__)
#include <immintrin.h>

#include "kernels.h"

#pragma GCC target("avx512bf16,avx512f,avx512bw,avx512dq,avx512vl,avx2,fma,f16c")
#define ISA_AVX512
#define ISA_BF16
// GCC 12 warns about the undefined vectors in its own intrinsics.
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#pragma GCC diagnostic ignored "-Wuninitialized"

namespace ascend_spec::avx512_bf16 {
constexpr const char* kName = "avx512_bf16";
constexpr int kLanes = 16, kRegisters = 32;
#include "kernel_set.h"
}  // namespace ascend_spec::avx512_bf16
#endif
