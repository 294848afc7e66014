// Compiles only the int8 kernels. dispatch.cpp puts them into the Arm sets.
#if defined(__aarch64__)
#include <arm_neon.h>

#include "kernels.h"

#pragma GCC target("arch=armv8.2-a+dotprod")
#define ISA_DOT

namespace ascend_spec::neon_dot {
constexpr int kLanes = 4;
// clang-format off
#include "simd.h"
#include "int8.h"
#include "int4.h"
// clang-format on
extern const Int8Kernels kKernels = kInt8Kernels;
}  // namespace ascend_spec::neon_dot
#endif
