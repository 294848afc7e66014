// Every kernel, for the instruction set that the including namespace describes with kName,
// kLanes and kRegisters.

// clang-format off
#include "simd.h"
#include "linear.h"
#include "attention.h"
#include "layers.h"
#include "random.h"
#include "distribution.h"
#include "verify.h"
// clang-format on

extern const Kernels kKernels;
const Kernels kKernels{kName,    kPanel, pack,   linear, attention,
                       rms_norm, rotary, swiglu, verify, read_rows};
