#if defined(__aarch64__)
#include <arm_neon.h>

#include "kernels.h"

#pragma GCC target("arch=armv8.2-a+bf16")
#define ISA_BF16

namespace ascend_spec::neon_bf16 {
constexpr const char* kName = "neon_bf16";
constexpr int kLanes = 4, kRegisters = 32;
#include "kernel_set.h"
}  // namespace ascend_spec::neon_bf16
#endif
