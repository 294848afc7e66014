"""Verification in Triton, for Ascend. This module launches the kernels of ascend_kernels.py.

Greedy decoding and plain sampling take three launches. Filters add one, and so does a rule other
than MATCH.
"""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from vllm.utils.math_utils import cdiv

from vllm_ascend_spec.ascend import runtime
from vllm_ascend_spec.ascend.ops import choice, forms
from vllm_ascend_spec.ascend.ops.verify import CUTOFFS, torch_body
from vllm_ascend_spec.ascend.ops.verify import ascend_kernels as kernels
from vllm_ascend_spec.ascend.ops.verify.batch import Rows, Rule, Sampling, VerifyOutput

# The on-chip buffer holds this many logits at a time. Tests check that every kernel then fits.
TILE = 2048


def bisected_cutoffs(rows: Rows, sampling: Sampling, cores: int | None = None) -> Tensor:
    """Returns what `torch_body.sorted_cutoffs` does. Cells past a request's end are undefined."""
    cutoffs = sampling.top_p.new_empty(len(rows.slots), rows.width)
    cores = cores or runtime.current().compute_units()
    kernels.find_cutoffs[(min(cores, int(rows.most_rows().sum())),)](
        logits=rows.logits,
        row_stride=rows.logits.stride(0),
        first_rows=rows.first_rows,
        end_rows=rows.end_rows,
        slots=rows.slots,
        temperatures=sampling.temperature,
        cutoffs=cutoffs,
        requests=len(rows.slots),
        width=rows.width,
        vocab=rows.logits.shape[1],
        top_ks=sampling.top_k,
        top_ps=sampling.top_p,
        min_ps=sampling.min_p,
        TILE=TILE,
    )
    return cutoffs


def _cutoffs(rows: Rows, sampling: Sampling, cores: int) -> Tensor:
    if choice.has_failed(CUTOFFS):
        return torch_body.sorted_cutoffs(rows, sampling)
    if forms.CUTOFFS.is_at("bisection"):
        return bisected_cutoffs(rows, sampling, cores)
    # The two forms add up top-p's mass in different orders, and a clock has chosen between them.
    # So a seeded request always bisects. The kernel skips the others, which it takes for greedy.
    of_seeded = replace(sampling, temperature=sampling.temperature.masked_fill(~sampling.seeded, 0))
    return torch.where(
        sampling.seeded[rows.slots, None],
        bisected_cutoffs(rows, of_seeded, cores),
        torch_body.sorted_cutoffs(rows, sampling),
    )


def verify(rows: Rows, sampling: Sampling, cores: int | None = None) -> VerifyOutput:
    requests = rows.slots.shape[0]
    vocab = rows.logits.shape[1]
    tokens = rows.slots.new_empty((requests, rows.width))
    num_tokens, unusable, rows_read, ends = rows.inputs.new_empty((4, requests))
    output = VerifyOutput(tokens, num_tokens, unusable, rows_read)
    if requests == 0:  # Ascend refuses an empty grid
        return output

    cores = cores or runtime.current().compute_units()
    request_grid = (min(cores, requests),)
    kernels.trim_rows[request_grid](
        rows.inputs, rows.first_rows, rows.end_rows, requests, ends, rows_read
    )
    most_rows = int(rows.most_rows().sum())
    rule = sampling.rule if sampling.any_sampled and rows.width > 1 else Rule.MATCH
    draft_logits = sampling.draft_logits if rule is not Rule.MATCH else None
    notes_shape = (requests * rows.width, kernels.FIELDS.value, kernels.MAX_PARTS.value)
    arguments: dict[str, Any] = {
        "logits": rows.logits,
        "row_stride": rows.logits.stride(0),
        "first_rows": rows.first_rows,
        "end_rows": ends,
        "slots": rows.slots,
        "temperatures": sampling.temperature,
        "notes": torch.empty(notes_shape, dtype=torch.float32, device=tokens.device),
        "requests": requests,
        "width": rows.width,
        "vocab": vocab,
    }
    filtered = sampling.any_sampled and sampling.any_filtered
    cutoffs = _cutoffs(rows._replace(end_rows=ends), sampling, cores) if filtered else None
    draft_temperature = sampling.draft_temperature
    arguments |= {
        "inputs": rows.inputs,
        "positions": rows.positions,
        "seeds": sampling.seeds,
        "seeded": sampling.seeded.view(torch.int8),
        "draft_logits": rows.logits if draft_logits is None else draft_logits,
        "draft_steps": 0 if draft_logits is None else draft_logits.shape[1],
        "draft_temperatures": sampling.temperature
        if draft_temperature is None
        else draft_temperature,
        "RULE": int(rule),
        "ONE_HOT": draft_logits is None,
    }
    scan_grid = (min(cores, most_rows * cdiv(vocab, TILE)),)
    kernels.scan_rows[scan_grid](
        **arguments,
        # Without top-k and top-p, the kernel never reads this pointer, but it must be a tensor.
        cutoffs=arguments["notes"] if cutoffs is None else cutoffs,
        filtered=int(filtered),
        TILE=TILE,
    )
    if rule is not Rule.MATCH:
        kernels.scan_residuals[scan_grid](**arguments, TILE=TILE)
    kernels.decide[request_grid](
        **arguments, tokens=tokens, num_tokens=num_tokens, unusable=unusable
    )
    return output
