"""Stand-ins for the kernels behind logprobs."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from vllm_ascend_spec.kernels import workspace
from vllm_ascend_spec.kernels.rows import Launchable, count_to, locate, read


def _by_parts(compute: Callable[..., Tensor], logits: Tensor, *others: Tensor) -> Tensor:
    results = [
        compute(*(rows[part] for rows in (logits, *others)))
        for part in workspace.parts(*logits.shape)
    ]
    return results[0] if len(results) == 1 else torch.cat(results)


def _token_logprobs(logits: Tensor, token_ids: Tensor) -> Tensor:
    logits = logits.float()
    return logits.gather(1, token_ids.long()) - logits.logsumexp(dim=-1, keepdim=True)


def compute_token_logprobs(logits: Tensor, token_ids: Tensor) -> Tensor:
    return _by_parts(_token_logprobs, logits, token_ids)


def _ranks(logits: Tensor, token_ids: Tensor) -> Tensor:
    return (logits >= logits.gather(1, token_ids.long()[:, None])).sum(dim=-1)


@Launchable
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


@Launchable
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


def get_prompt_logprobs_token_ids(
    num_tokens: int,
    query_start_loc: Tensor,
    idx_mapping: Tensor,
    num_computed_tokens: Tensor,
    all_token_ids: Tensor,
) -> Tensor:
    request, offset = locate(query_start_loc[: len(idx_mapping) + 1], num_tokens)
    slots = idx_mapping[request]
    return read(all_token_ids, slots, num_computed_tokens[slots] + offset + 1).long()


def get_num_nans(logits: Tensor) -> Tensor:
    return _by_parts(lambda rows: rows.isnan().sum(dim=-1).int(), logits)
