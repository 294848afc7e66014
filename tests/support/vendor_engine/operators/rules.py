"""The tables of operators, and what their formulas state their rules with."""

import inspect
from functools import wraps
from itertools import pairwise

import torch

from vllm_ascend_spec.ascend.ops.operators.operator import same_dtype
from vllm_ascend_spec.ascend.runtime.emulator.audit import ContractError

TORCH_NPU = {}  # torch_npu.NAME
C_ASCEND = {}  # torch.ops._C_ascend.NAME, which vllm-ascend's wheel brings
FLA = {}  # fla_npu.ops.ascendc.NAME

# Our one licence: float32 may stand for bfloat16, so that a test can compare with a reference.
BFLOAT16 = (torch.bfloat16, torch.float32)
HALVES = (torch.float16, *BFLOAT16)
INDICES = (torch.int32, torch.int64)


def _described(value):
    if isinstance(value, torch.Tensor):
        is_brief = value.numel() <= 16 and not value.is_floating_point()
        return f"{value.dtype}{list(value.shape)}" + (f" {value.tolist()}" if is_brief else "")
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(_described, value[:16]))}]"
    return repr(value)


def operator(table):
    """Enters a formula under its own name, and has its refusals show the call."""

    def enter(formula):
        @wraps(formula)
        def call(*args, **kwargs):
            try:
                return formula(*args, **kwargs)
            except ContractError as error:
                given = inspect.signature(formula).bind(*args, **kwargs).arguments
                shown = ", ".join(f"{name}={_described(value)}" for name, value in given.items())
                error.add_note(f"The call was {formula.__name__}({shown}).")
                raise

        table[formula.__name__] = call
        return call

    return enter


def require(holds, rule):
    if not holds:
        raise ContractError(f"An NPU requires that {rule}.")


def implemented(holds, what):
    if not holds:
        raise NotImplementedError(f"There is a formula only for {what}.")


def require_halves(*tensors):
    require(same_dtype(*tensors, among=HALVES), "the inputs are all float16 or all bfloat16")


def poison(shape, dtype):
    """Returns what stands for memory that nothing wrote: NaN, or an index far out of range."""
    return torch.full(shape, torch.nan if dtype.is_floating_point else 2**30, dtype=dtype)


def spans(ends, rows):
    """Returns the slice of each sequence, from their cumulative lengths."""
    found = [slice(start, end) for start, end in pairwise([0, *ends])]
    rise = all(span.start <= span.stop <= rows for span in found)
    require(rise, "cumulative lengths never fall, and end within the rows")
    return found
