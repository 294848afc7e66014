"""Compares each operator on the device with its torch formula in float32 on the CPU."""

from collections.abc import Callable, Iterator
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from vllm_ascend_spec.ascend.ops.operators.operator import HALVES, Arguments, Operator
from vllm_ascend_spec.ascend.ops.operators.table import OPERATORS
from vllm_ascend_spec.tools.check import Finding, attempt, require

TOLERANCES = {torch.bfloat16: 2e-2, torch.float16: 3e-3, torch.float32: 2e-5}
_TRIED_AT_START_UP = {"quant_grouped_swiglu"}


def outcome(operator: Operator, body: Callable[..., Any], arguments: Arguments) -> list[Tensor]:
    """Calls `body`, and returns its results followed by the arguments that it mutates."""
    keywords = {name: arguments.pop(name) for name in operator.keywords}
    found = [body(*arguments.values(), **keywords), *map(arguments.get, operator.mutates)]
    return [leaf for leaf in tree_leaves(found) if leaf is not None]


def relative_error(operator: Operator, arguments: Arguments, where: torch.device) -> float:
    """Returns the operator's largest error against its formula, on the device `where`.

    Each output's error is relative to its largest magnitude, or absolute if that is below 1.
    """
    exact = tree_map_only(Tensor, lambda t: t.to(_widened(t.dtype), copy=True), arguments)
    exact |= {name: arguments[name] for name in operator.keeps_type}
    on_device = tree_map_only(Tensor, lambda t: t.to(where, copy=True), arguments)
    on_device |= {name: pack(on_device[name]) for name, pack in operator.packs.items()}
    both = outcome(operator, operator, on_device), outcome(operator, operator.formula, exact)
    # Only the parts of the results that an NPU defines are compared.
    defined = partial(operator.defined, SimpleNamespace(**arguments))
    errors = []
    for got, wanted in zip(*map(defined, both), strict=True):
        require(got.shape == wanted.shape, f"shape {list(got.shape)}, not {list(wanted.shape)}")
        slack = operator.rounds_inexact_values and got.dtype == torch.int8
        # The difference of two infinities would be NaN.
        got, wanted = (t.masked_fill(t.isneginf(), -100) for t in (got.cpu().float(), wanted))
        error = ((got - wanted).abs().max() - int(slack)).clamp(min=0)
        errors.append(error / wanted.abs().max().clamp(min=1))
    return float(torch.stack(errors).max())


def _widened(dtype: torch.dtype) -> torch.dtype:
    return torch.float32 if dtype.is_floating_point else dtype


def _check_operator(operator: Operator, sample_name: str, where: torch.device) -> str:
    torch.manual_seed(0)
    errors = {
        dtype: relative_error(operator, operator.sample_inputs[sample_name](dtype), where)
        for dtype in HALVES
    }
    for dtype, error in errors.items():
        require(error <= TOLERANCES[dtype], f"error {error:.2g} in {dtype}")
    return f"error {max(errors.values()):.1g}"


def findings(where: torch.device) -> Iterator[Finding]:
    for name, operator in OPERATORS.items():
        advice = "A server does without it" if name in _TRIED_AT_START_UP else "Do not serve"
        remedy = f"{advice}. Check the versions above, and report this with `check --json`."
        for sample_name in operator.sample_inputs:
            label = f"operator {name} ({sample_name})" if sample_name else f"operator {name}"
            yield attempt(label, remedy, partial(_check_operator, operator, sample_name, where))
