"""Stand-ins for the kernels behind logprobs."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from vllm_ascend_spec.ascend.ops import workspace
from vllm_ascend_spec.ascend.ops.fallbacks.fallback import fallback_for
from vllm_ascend_spec.ascend.ops.fallbacks.sample_state import SLOTS, VOCAB, SampleState, ints
from vllm_ascend_spec.speculation.tensors import count_to, read, spread


def _by_parts(compute: Callable[..., Tensor], logits: Tensor, *others: Tensor) -> Tensor:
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


@compute_token_logprobs.tried_on
def _(w: SampleState) -> tuple[Any, ...]:
    return w.logits, ints(VOCAB, w.rows, 3).long()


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


@ranks.tried_by
def _(w: SampleState, kernel: Any) -> Any:
    ranks, tokens = torch.zeros(w.rows).long(), ints(VOCAB, w.rows).long()
    kernel[(w.rows,)](ranks, w.logits.round(), VOCAB, tokens, VOCAB, BLOCK_SIZE=128)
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
    columns, chosen = count_to(token_ids.shape[1] - 1, slots), num_chosen_ids[slots, None]
    ids = read(chosen_ids, slots[:, None], columns)
    if NUM_TOPK:
        top = read(top_ids, count_to(len(slots), slots)[:, None], columns)
        ids = torch.where(chosen > 0, ids, top)
    valid[:, 0].fill_(True)
    valid[:, 1:] = columns < torch.where(chosen > 0, chosen, NUM_TOPK)
    token_ids[:, 0] = sampled
    token_ids[:, 1:] = ids * valid[:, 1:]


@fill_logprob_token_ids.tried_by
def _(w: SampleState, kernel: Any) -> Any:
    ids, valid = torch.zeros(w.rows, 5).long(), torch.zeros(w.rows, 5).bool()
    chosen = (w.row_slots, ints(5, SLOTS), ints(VOCAB, SLOTS, 8), 8)
    kernel[(w.rows,)](
        *(ids, 5, valid, 5, ints(VOCAB, w.rows).long(), ints(VOCAB, w.rows, 3), 3, *chosen),
        NUM_TOPK=int(ints(4)),
        PADDED_COLS=4,
    )
    return ids, valid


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


@get_prompt_logprobs_token_ids.tried_on
def _(w: SampleState) -> tuple[Any, ...]:
    return w.num_tokens, w.starts, w.slots, w.computed, w.tokens


@fallback_for("metrics.logits.get_num_nans")
def get_num_nans(logits: Tensor) -> Tensor:
    return _by_parts(lambda rows: rows.isnan().sum(dim=-1).int(), logits)


@get_num_nans.tried_on
def _(w: SampleState) -> tuple[Any, ...]:
    return (w.logits.masked_fill(w.logits > 4, torch.nan),)
