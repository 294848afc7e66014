// Compiles every kernel for one instruction set. Each isa_*.cpp that includes this file does so
// inside its own namespace, after defining kName, kLanes and kRegisters.

// clang-format off
#include "simd.h"
#include "linear.h"
#include "attention.h"
#include "lane_products.h"
#include "latent_attention.h"
#include "indexer.h"
#include "layers.h"
#include "experts.h"
#include "delta_rule.h"
#include "int8.h"
#include "int4.h"
#include "random.h"
#include "distribution.h"
#include "verify.h"
// clang-format on

extern const Kernels kKernels;
const Kernels kKernels{
    .name = kName,
    .panel_width = kPanel,
    .pack = pack,
    .linear = linear,
    .add_linear = add_linear,
    .grouped_matmul = grouped_matmul,
    .mix_experts = mix_experts,
    .attention = attention,
    .latent_attention = latent_attention,
    .head_matmul = head_matmul,
    .select_keys = select_keys,
    .rms_norm = rms_norm,
    .rotary = rotary,
    .swiglu = swiglu,
    .delta_rule = delta_rule,
    .verify = verify,
    .read_rows = read_rows,
    .int8 = kInt8Kernels,
};
