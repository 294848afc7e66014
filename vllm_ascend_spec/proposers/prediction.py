"""Follows each request's predicted output across the reply's insertions and deletions.

A request has an anchor: the last place at which reply and prediction surely agreed. Each place of
the prediction is scored by the tokens that match before it, less the bits that it takes to say how
far it is from where the anchor points. So a short match counts nearby, and a long one anywhere.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from vllm.utils.torch_utils import async_tensor_h2d

from vllm_ascend_spec.catalog.copies import MOST_PREDICTED_TOKENS
from vllm_ascend_spec.kernels.bookkeeping.lookup import histories, match_sizes
from vllm_ascend_spec.kernels.rows import count_to, put_where, read
from vllm_ascend_spec.proposers.interface import NO_DRAFT, Step

_DEPTH = 6  # tokens compared, before the reply's newest
_BITS_A_TOKEN = 4
_BITS_OF_A_SWAP = 1  # the score of "one token was replaced by another"
_ANCHORING_MATCH = 3
_STEP_BACK = 3  # further places that each place behind the anchor counts for


class Followed(NamedTuple):
    drafts: Tensor  # [requests, count]
    is_sure: Tensor  # [requests, 1]


def _scores(sizes: Tensor, place: Tensor, gap: Tensor) -> Tensor:
    """The reply has gone on for `gap` tokens since it agreed with the prediction at `place`."""
    ahead, gap = (count_to(sizes.shape[1], sizes) - place).float(), gap.float()
    distance = (ahead - gap).abs() - _STEP_BACK * ahead.clamp(max=0) + gap.clamp(min=0)
    return _BITS_A_TOKEN * sizes.float() - distance.log1p() / math.log(2)


class Predictions:
    def __init__(self, req_states: Any) -> None:
        self._states, slots = req_states, req_states.max_num_reqs
        like: dict[str, Any] = {"dtype": torch.int32, "device": req_states.device}
        width = min(req_states.max_model_len, MOST_PREDICTED_TOKENS)
        self._tokens = torch.zeros(slots, width, **like)
        # The anchor's places in the prediction and in the request's text, where the reply starts,
        # and the prediction's length.
        self._marks = torch.zeros(slots, 4, **like)
        self.lengths: dict[int, int] = {}  # by slot, until the slot is given again

    def put(self, slot: int, tokens: Sequence[int], prompt_len: int) -> None:
        """No tokens clear the slot."""
        self.lengths.pop(slot, None)
        async_tensor_h2d([0, prompt_len, prompt_len, len(tokens)], out=self._marks[slot])
        if tokens:
            self.lengths[slot] = len(tokens)
            async_tensor_h2d(np.array(tokens, np.int32), out=self._tokens[slot, : len(tokens)])

    def follow(self, step: Step, width: int, count: int, token_mask: int) -> Followed:
        """`width` covers the longest prediction. `token_mask` takes a salt's marks off a token."""
        slots, decodes = step.input_batch.idx_mapping.long(), step.num_sampled[:, None] > 0
        place, seen, start, length = self._marks[slots].long().split(1, dim=1)
        end = self._states.total_len.gpu[slots, None].long()
        back = end - 1 - count_to(1 + _DEPTH, slots)
        tail = read(self._states.all_token_ids.gpu, slots[:, None], back) & token_mask
        tail = tail.where(back >= start, -2)
        tokens = histories(self._tokens, slots, width)
        within = count_to(tokens.shape[1], slots) < length

        # The newest token is the one that may have ended a run of drafts, so anchor without it.
        before = match_sizes(tokens, tail[:, 1:], within)
        score, best = _scores(before, place, end - 1 - seen).max(dim=1, keepdim=True)
        moves = decodes & (score > 0) & (before.gather(1, best) >= _ANCHORING_MATCH)
        place, seen = best.where(moves, place), (end - 1).where(moves, seen)
        cells = slots[:, None] * self._marks.shape[1] + count_to(2, slots)
        put_where(self._marks, cells, torch.cat([place, seen], dim=1), moves.expand(-1, 2))

        sizes = (before + 1) * (tokens == tail[:, :1])
        sizes = torch.nn.functional.pad(sizes, (1, 0))[:, :-1] * within
        score, best = _scores(sizes, place, end - seen).max(dim=1, keepdim=True)
        just_agreed = end - seen == 1
        in_step = just_agreed & (best == place + 1)
        is_sure = (score > 0) & (in_step | (sizes.gather(1, best) >= _ANCHORING_MATCH))
        swapped = just_agreed & (score < _BITS_OF_A_SWAP)
        places = (place + 1).where(swapped, best) + count_to(count, slots)
        found = decodes & (swapped | (score > 0)) & (places < length)
        drafts = read(self._tokens, slots[:, None], places).long().where(found, NO_DRAFT)
        return Followed(drafts, is_sure & found[:, :1])
