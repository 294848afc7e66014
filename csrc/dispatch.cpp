#include <sys/auxv.h>

#include "kernels.h"

namespace ascend_spec {

namespace avx512_bf16 {
extern const Kernels kKernels;
}
namespace avx512 {
extern const Kernels kKernels;
}
namespace avx2 {
extern const Kernels kKernels;
}
namespace neon_bf16 {
extern const Kernels kKernels;
}
namespace portable {
extern const Kernels kKernels;
}

std::vector<const Kernels*> available_kernels() {
  std::vector<const Kernels*> sets;
#if defined(__x86_64__) && !defined(PORTABLE_LANES)
  __builtin_cpu_init();
  if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl")) {
    if (__builtin_cpu_supports("avx512bf16")) sets.push_back(&avx512_bf16::kKernels);
    sets.push_back(&avx512::kKernels);
  }
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma"))
    sets.push_back(&avx2::kKernels);
#elif defined(__aarch64__) && !defined(PORTABLE_LANES)
  constexpr unsigned long kBf16 = 1 << 14;  // HWCAP2_BF16, which older C libraries lack
  if (getauxval(AT_HWCAP2) & kBf16) sets.push_back(&neon_bf16::kKernels);
#endif
  sets.push_back(&portable::kKernels);
  return sets;
}

}  // namespace ascend_spec
