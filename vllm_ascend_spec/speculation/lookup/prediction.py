"""Follows each request's predicted output across the reply's insertions and deletions.

A request has an anchor: the last place at which reply and prediction surely agreed. Each place of
the prediction is scored by the tokens that match before it, less the bits that it takes to say how
far it is from where the anchor points. So a short match counts nearby, and a long one anywhere.

Predictions are cut into tiles of one size, and a step scores only the tiles that its requests have.
So the work is in proportion to the predictions' own lengths, whatever else is in the batch.
"""

import math
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from vllm.utils.math_utils import cdiv
from vllm.utils.torch_utils import async_tensor_h2d
from vllm.v1.core.sched.output import NewRequestData

from vllm_ascend_spec.speculation.lookup.matching import match_sizes
from vllm_ascend_spec.speculation.lookup.predicted_tokens import (
    PREDICTION_TILE,
    max_prediction_tiles,
    prediction_of,
)
from vllm_ascend_spec.speculation.lookup.source import CONFIDENT_MATCH, Candidates, DraftSource
from vllm_ascend_spec.speculation.proposer import NO_DRAFT, Step
from vllm_ascend_spec.speculation.protocol import Source
from vllm_ascend_spec.speculation.tensors import count_to, read, spread

_DEPTH = 6  # tokens compared, before the reply's newest
_OVERLAP = 1 + _DEPTH  # a tile starts with the tokens that a match at its first place reaches
_BITS_A_TOKEN = 4
_BITS_OF_A_SWAP = 1  # the score of "one token was replaced by another"
_ANCHORING_MATCH = 3
_STEP_BACK = 3  # further places that each place behind the anchor counts for
_NO_SCORE = -1e9


class _Tiles(NamedTuple):
    """The tiles that one step scores, packed in the order of their slots."""

    slots: Tensor  # [tiles]
    places: Tensor  # [tiles, PREDICTION_TILE]; in the prediction
    of_slot: Tensor  # [slots, tiles a slot]; where each slot's tiles are among these
    is_real: Tensor  # [slots, tiles a slot]


class _Best(NamedTuple):
    """Each slot's best place in its prediction. All are [slots, 1]."""

    score: Tensor
    place: Tensor
    match: Tensor  # the tokens that match before it


def _best(tiles: _Tiles, matches: Tensor, anchor: Tensor, gap: Tensor) -> _Best:
    """Each reply has gone on for `gap` tokens since it agreed with its prediction at `anchor`."""
    ahead, gap = (tiles.places - anchor[tiles.slots]).float(), gap[tiles.slots].float()
    distance = (ahead - gap).abs() - _STEP_BACK * ahead.clamp(max=0) + gap.clamp(min=0)
    scores = _BITS_A_TOKEN * matches.float() - distance.log1p() / math.log(2)
    scores, columns = scores.max(dim=1)
    score, own = scores[tiles.of_slot].where(tiles.is_real, _NO_SCORE).max(dim=1, keepdim=True)
    tile = tiles.of_slot.gather(1, own)
    return _Best(score, own * PREDICTION_TILE + columns[tile], matches[tile, columns[tile]])


class PredictionSource(DraftSource):
    label = Source.PREDICTION

    def __init__(self, req_states: Any, max_k: int, token_mask: int, beside_a_model: bool) -> None:
        """`token_mask` takes a salt's marks off a token of a request's history."""
        self._states, self._token_mask = req_states, token_mask
        # Beside a drafter, a guess is worth one token less than a confident match, so that one
        # draft token that agrees confirms it. Another lookup's short match must not outrank it.
        self._discount_of_a_guess = int(beside_a_model)
        slots, device = req_states.max_num_reqs, req_states.device
        self._tiles_a_slot = max_prediction_tiles(req_states.max_model_len)
        shape = (slots * self._tiles_a_slot, _OVERLAP + PREDICTION_TILE)
        self._tokens = torch.zeros(shape, dtype=torch.int32, device=device)
        # The anchor's places in the prediction and in the request's text, where the reply starts,
        # and the prediction's length.
        self._marks = torch.zeros(slots, 4, dtype=torch.int32, device=device)
        self._first_tiles = torch.zeros(slots + 1, dtype=torch.int64, device=device)
        self._selected: dict[int, int] = {}  # what `_first_tiles` was made from
        self.tile_counts: dict[int, int] = {}  # by slot, until the slot is given again
        # By slot, from the last `follow`.
        self.drafts = torch.full((slots, max_k), NO_DRAFT, dtype=torch.int64, device=device)
        self.is_confident = torch.zeros(slots, 1, dtype=torch.bool, device=device)

    def add_request(self, slot: int, data: NewRequestData) -> None:
        tokens = prediction_of(data.sampling_params)
        if len(tokens) or slot in self.tile_counts:
            self.put(slot, tokens, data.prompt_len)

    def candidates(self, step: Step) -> Candidates:
        """Returns what the last `follow` has left."""
        slots = step.input_batch.idx_mapping.long()
        tokens = self.drafts[slots].where(step.num_sampled[:, None] > 0, NO_DRAFT)
        is_a_guess = ~self.is_confident[slots]
        return Candidates(tokens, CONFIDENT_MATCH - is_a_guess.long() * self._discount_of_a_guess)

    def put(self, slot: int, tokens: np.ndarray, prompt_len: int) -> None:
        """No tokens clear the slot."""
        self.tile_counts.pop(slot, None)
        async_tensor_h2d([0, prompt_len, prompt_len, len(tokens)], out=self._marks[slot])
        if count := cdiv(len(tokens), PREDICTION_TILE):
            self.tile_counts[slot] = count
            padded = np.pad(tokens, (_OVERLAP, -len(tokens) % PREDICTION_TILE), constant_values=-1)
            windows = np.lib.stride_tricks.sliding_window_view(padded, self._tokens.shape[1])
            first = slot * self._tiles_a_slot
            tiles = windows[::PREDICTION_TILE].copy()
            async_tensor_h2d(tiles, out=self._tokens[first : first + count])

    def select(self, slots: Iterable[int]) -> int:
        """Has `follow` work on the predictions of these slots. Returns their number of tiles."""
        selected = {slot: self.tile_counts[slot] for slot in slots if slot in self.tile_counts}
        if selected != self._selected:
            self._selected, counts = selected, np.zeros(len(self._first_tiles), dtype=np.int64)
            counts[[slot + 1 for slot in selected]] = list(selected.values())
            async_tensor_h2d(counts.cumsum(), out=self._first_tiles)
            if not selected:  # `follow` will not run, and a graph still reads these
                self.drafts.fill_(NO_DRAFT)
                self.is_confident.fill_(False)
        return sum(selected.values())

    def follow(self, tile_count: int) -> None:
        """Moves the anchors, and leaves each slot's drafts. It reads only the device's state, so a
        graph may hold it, with a `tile_count` above that of the selected predictions."""
        tiles = self._tiles(tile_count)
        anchor, seen, start, length = self._marks.long().T.contiguous()[..., None].unbind()
        slots = count_to(len(anchor), anchor)[:, None]
        end = self._states.total_len.gpu[:, None].long()
        is_replying = (end > start) & tiles.is_real[:, :1]
        back = end - 1 - count_to(1 + _DEPTH, end)
        tail = read(self._states.all_token_ids.gpu, slots, back) & self._token_mask
        tail = tail.where(back >= start, -2)[tiles.slots]  # [tiles, 1 + depth], newest first
        tokens = self._tokens[self._row(tiles.slots, tiles.places[:, 0])]
        within = tiles.places < length[tiles.slots]

        # The newest token is the one that may have ended a run of drafts, so anchor without it.
        before = match_sizes(tokens, tail[:, 1:], torch.ones_like(tokens, dtype=torch.bool))
        best = _best(tiles, before[:, _OVERLAP:] * within, anchor, end - 1 - seen)
        moves = is_replying & (best.score > 0) & (best.match >= _ANCHORING_MATCH)
        anchor, seen = best.place.where(moves, anchor), (end - 1).where(moves, seen)
        self._marks.copy_(torch.cat([anchor, seen, start, length], dim=1))

        with_newest = (before + 1) * (tokens == tail[:, :1])  # matches that end at each place
        best = _best(tiles, with_newest[:, _OVERLAP - 1 : -1] * within, anchor, end - seen)
        just_agreed = end - seen == 1
        in_step = just_agreed & (best.place == anchor + 1)
        is_confident = (best.score > 0) & (in_step | (best.match >= _ANCHORING_MATCH))
        swapped = just_agreed & (best.score < _BITS_OF_A_SWAP)
        places = (anchor + 1).where(swapped, best.place) + count_to(self.drafts.shape[1], end)
        found = is_replying & (swapped | (best.score > 0)) & (places < length)
        places = places * found
        drafts = read(self._tokens, self._row(slots, places), places % PREDICTION_TILE + _OVERLAP)
        self.drafts.copy_(drafts.where(found, NO_DRAFT))
        self.is_confident.copy_(is_confident & found[:, :1])

    def _row(self, slots: Tensor, places: Tensor) -> Tensor:
        return slots * self._tiles_a_slot + places // PREDICTION_TILE

    def _tiles(self, count: int) -> _Tiles:
        firsts = self._first_tiles
        slots, numbers = spread(firsts, count)
        numbers = numbers.clamp(max=self._tiles_a_slot - 1)  # padding counts as the last slot's
        places = numbers[:, None] * PREDICTION_TILE + count_to(PREDICTION_TILE, firsts)
        of_slot = firsts[:-1, None] + count_to(self._tiles_a_slot, firsts)
        return _Tiles(slots, places, of_slot.clamp(max=count - 1), of_slot < firsts[1:, None])
