// Compiles only the int8 kernels. dispatch.cpp puts them into the AVX-512 sets.
#if defined(__x86_64__)
#include <immintrin.h>

#include "kernels.h"

#pragma GCC target("avx512vnni,avx512f,avx512bw,avx512dq,avx512vl,avx2,fma,f16c")
#define ISA_AVX512
#define ISA_VNNI
// GCC 12 warns about the undefined vectors in its own intrinsics.
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#pragma GCC diagnostic ignored "-Wuninitialized"

namespace ascend_spec::avx512_vnni {
constexpr int kLanes = 16;
// clang-format off
#include "simd.h"
#include "int8.h"
#include "int4.h"
// clang-format on
extern const Int8Kernels kKernels = kInt8Kernels;
}  // namespace ascend_spec::avx512_vnni
#endif
