#include <sys/auxv.h>

#include "kernels.h"

namespace ascend_spec {

namespace avx512_bf16 {
extern const Kernels kKernels;
}
namespace avx512_vnni {
extern const Int8Kernels kKernels;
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
namespace neon_dot {
extern const Int8Kernels kKernels;
}
namespace portable {
extern const Kernels kKernels;
}

// Returns kSet with its int8 kernels replaced by kInt8, for a processor that has dot products of
// bytes.
template <const Kernels& kSet, const Int8Kernels& kInt8>
const Kernels* with_dots(const char* name) {
  static const Kernels both = [=] {
    Kernels set = kSet;
    set.name = name;
    set.int8 = kInt8;
    return set;
  }();
  return &both;
}

std::vector<const Kernels*> available_kernels() {
  std::vector<const Kernels*> sets;
#if defined(__x86_64__) && !defined(PORTABLE_LANES)
  __builtin_cpu_init();
  if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl")) {
    const bool dots = __builtin_cpu_supports("avx512vnni");
    if (__builtin_cpu_supports("avx512bf16"))
      sets.push_back(dots ? with_dots<avx512_bf16::kKernels, avx512_vnni::kKernels>("avx512_bf16")
                          : &avx512_bf16::kKernels);
    if (dots) sets.push_back(with_dots<avx512::kKernels, avx512_vnni::kKernels>("avx512_vnni"));
    sets.push_back(&avx512::kKernels);
  }
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma"))
    sets.push_back(&avx2::kKernels);
#elif defined(__aarch64__) && !defined(PORTABLE_LANES)
  constexpr unsigned long kBf16 = 1 << 14;  // HWCAP2_BF16, which older C libraries lack
  const bool dots = getauxval(AT_HWCAP) & HWCAP_ASIMDDP;
  if (getauxval(AT_HWCAP2) & kBf16)
    sets.push_back(dots ? with_dots<neon_bf16::kKernels, neon_dot::kKernels>("neon_bf16")
                        : &neon_bf16::kKernels);
  if (dots) sets.push_back(with_dots<portable::kKernels, neon_dot::kKernels>("neon_dot"));
#endif
  sets.push_back(&portable::kKernels);
  return sets;
}

}  // namespace ascend_spec
