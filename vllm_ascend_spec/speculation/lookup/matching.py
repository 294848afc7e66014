"""Reads the results of vLLM's lookup kernels, and matches tokens in plain torch operators."""

from collections.abc import Iterable

import numpy as np
import torch
from torch import Tensor
from vllm.v1.worker.gpu.states import RequestState

LONG_KEY = 4  # Suffix decoding indexes its corpus by so many tokens before a place.


def match_sizes(tokens: Tensor, tail: Tensor, wanted: Tensor) -> Tensor:
    """Returns, for each wanted place of `tokens`, how many tokens before it match the row's tail.

    `tokens` and `wanted` are [rows, width]. `tail` is [rows, depth], with the newest token first.
    """
    width, depth = tokens.shape[1], tail.shape[1]
    shifted = torch.nn.functional.pad(tokens, (depth, 0), value=-1)
    alive, sizes = wanted, torch.zeros_like(tokens)
    for back in range(depth):
        start = depth - 1 - back
        alive = alive & (shifted[:, start : start + width] == tail[:, back, None])
        sizes += alive
    return sizes


def best_scores(scratch: Tensor, blocks: int, from_upstream: bool) -> Tensor:
    """Returns [requests] of the best match's score, after drafting.

    vLLM's kernels leave a score for each block of the history, and ours put the best first.
    """
    return scratch[:, :blocks].amax(dim=1) if from_upstream else scratch[:, 0]


def ngram_match(scores: Tensor, max_model_len: int) -> Tensor:
    """Returns where the draft tokens start in each history, or 0 if there is no match."""
    packed = (scores - 1).clamp(min=0)
    return packed // (max_model_len + 1) + packed % (max_model_len + 1)


def longest_reply(states: RequestState, finished: Iterable[str], max_k: int) -> int:
    """Returns the host's bound on the tokens that any of these requests adds to the corpus."""
    slots = [states.req_id_to_index[each] for each in finished if each in states.req_id_to_index]
    # The host's count is from before the last step, which ran one token and drew up to k + 1.
    known = np.maximum(states.num_computed_tokens_np[slots] + 1, states.prefill_len.np[slots])
    prompt_kept = LONG_KEY - 1
    return int((known - states.prompt_len.np[slots]).max(initial=0)) + max_k + 1 + prompt_kept
