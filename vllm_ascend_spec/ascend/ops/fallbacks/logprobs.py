"""Torch fallbacks for the kernels that compute logprobs and count NaNs in the logits."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from vllm_ascend_spec.ascend.ops import workspace
from vllm_ascend_spec.ascend.ops.fallbacks.fallback import fallback_for
from vllm_ascend_spec.ascend.ops.fallbacks.sample_state import SLOTS, VOCAB, SampleState, ints
from vllm_ascend_spec.speculation.tensors import count_to, read, spread


def _by_parts(compute: Callable[..., Tensor], logits: Tensor, *others: Tensor) -> Tensor:
    """Calls `compute` on as many rows at a time as fit the workspace, and joins the results."""
    results = [
        compute(*(rows[part] for rows in (logits, *others)))
        for part in workspace.parts(*logits.shape)
    ]
    return results[0] if len(results) == 1 else torch.cat(results)


def _token_logprobs(logits: Tensor, token_ids: Tensor) -> Tensor:
    logits = logits.float()
    return logits.gather(1, token_ids.long()) - logits.logsumexp(dim=-1, keepdim=True)


@fallback_for("sample.logprob.compute_token_logprobs")
def compute_token_logprobs(logits: Tensor, token_ids: Tensor) -> Tensor:
    return _by_parts(_token_logprobs, logits, token_ids)


@compute_token_logprobs.sample_inputs
def _(state: SampleState) -> tuple[Any, ...]:
    return state.logits, ints(VOCAB, state.rows, 3).long()


def _ranks(logits: Tensor, token_ids: Tensor) -> Tensor:
    return (logits >= logits.gather(1, token_ids.long()[:, None])).sum(dim=-1)


@fallback_for("sample.logprob._ranks_kernel")
def ranks(
    grid: Any,
    output: Tensor,
    logits: Tensor,
    logits_stride: int,
    token_ids: Tensor,
    vocab_size: int,
    **constants: Any,
) -> None:
    output.copy_(_by_parts(_ranks, logits, token_ids))


@ranks.sample_run
def _(state: SampleState, kernel: Any) -> Any:
    ranks = torch.zeros(state.rows).long()
    tokens = ints(VOCAB, state.rows).long()
    kernel[(state.rows,)](ranks, state.logits.round(), VOCAB, tokens, VOCAB, BLOCK_SIZE=128)
    return ranks


@fallback_for("sample.logprob._fill_logprob_token_ids_kernel")
def fill_logprob_token_ids(
    grid: Any,
    token_ids: Tensor,  # [rows, 1 + columns]
    token_ids_stride: int,
    valid: Tensor,
    valid_stride: int,
    sampled: Tensor,
    top_ids: Tensor,
    top_ids_stride: int,
    slots: Tensor,
    num_chosen_ids: Tensor,
    chosen_ids: Tensor,
    chosen_ids_stride: int,
    NUM_TOPK: int,
    **constants: Any,
) -> None:
    """Lists the tokens whose logprobs each row reports.

    The sampled token comes first. The request's `logprob_token_ids` follow if it has any, and
    otherwise the top `NUM_TOPK` tokens.
    """
    columns = count_to(token_ids.shape[1] - 1, slots)
    num_chosen = num_chosen_ids[slots, None]
    ids = read(chosen_ids, slots[:, None], columns)
    if NUM_TOPK:
        top = read(top_ids, count_to(len(slots), slots)[:, None], columns)
        ids = torch.where(num_chosen > 0, ids, top)
    valid[:, 0].fill_(True)
    valid[:, 1:] = columns < torch.where(num_chosen > 0, num_chosen, NUM_TOPK)
    token_ids[:, 0] = sampled
    token_ids[:, 1:] = ids * valid[:, 1:]


@fill_logprob_token_ids.sample_run
def _(state: SampleState, kernel: Any) -> Any:
    token_ids = torch.zeros(state.rows, 5).long()
    valid = torch.zeros(state.rows, 5).bool()
    num_chosen_ids = ints(5, SLOTS)
    chosen_ids = ints(VOCAB, SLOTS, 8)
    sampled = ints(VOCAB, state.rows).long()
    top_ids = ints(VOCAB, state.rows, 3)
    kernel[(state.rows,)](
        token_ids,
        token_ids.stride(0),
        valid,
        valid.stride(0),
        sampled,
        top_ids,
        top_ids.stride(0),
        state.row_slots,
        num_chosen_ids,
        chosen_ids,
        chosen_ids.stride(0),
        NUM_TOPK=int(ints(4)),
        PADDED_COLS=4,
    )
    return token_ids, valid


@fallback_for("sample.prompt_logprob.get_prompt_logprobs_token_ids")
def get_prompt_logprobs_token_ids(
    num_tokens: int,
    query_start_loc: Tensor,
    idx_mapping: Tensor,
    num_computed_tokens: Tensor,
    all_token_ids: Tensor,
) -> Tensor:
    request, offset = spread(query_start_loc[: len(idx_mapping) + 1], num_tokens)
    slots = idx_mapping[request]
    return read(all_token_ids, slots, num_computed_tokens[slots] + offset + 1).long()


@get_prompt_logprobs_token_ids.sample_inputs
def _(state: SampleState) -> tuple[Any, ...]:
    return state.num_tokens, state.starts, state.slots, state.computed, state.tokens


@fallback_for("metrics.logits.get_num_nans")
def get_num_nans(logits: Tensor) -> Tensor:
    return _by_parts(lambda rows: rows.isnan().sum(dim=-1).int(), logits)


@get_num_nans.sample_inputs
def _(state: SampleState) -> tuple[Any, ...]:
    return (state.logits.masked_fill(state.logits > 4, torch.nan),)
