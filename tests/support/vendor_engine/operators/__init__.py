"""The vendor's operators as torch formulas, each of which refuses what an Atlas A2 would.

A formula has the parameters of the real operator, less those that nothing here passes, so Python
refuses these. A call that breaks a rule raises ContractError, and a lawful one that we have no
formula for raises NotImplementedError. Whatever an NPU leaves undefined is poison.

The formulas are our reading of these sources, which each docstring names in short:

- "its page": docs/zh/custom_APIs/torch_npu/ in Ascend/op-plugin, at 517f2e7d.
- "our `name`": the contracts of that operator in vllm_ascend_spec/ascend/ops/operators/.
- ops-transformer: hicann/ops-transformer, which holds CANN's kernels.
- fla_npu: flashserve/flash-linear-attention-npu.

Where a page forbids what vllm-ascend does on hardware, the latter wins, and the docstring says so.
"""

from tests.support.vendor_engine.operators import (
    attention,
    dense,
    experts,
    latent,
    recurrent,
    sparse,
)
from tests.support.vendor_engine.operators.rules import C_ASCEND, FLA, TORCH_NPU

__all__ = [
    "C_ASCEND",
    "FLA",
    "TORCH_NPU",
    "attention",
    "dense",
    "experts",
    "latent",
    "recurrent",
    "sparse",
]
