"""Follows each request's predicted output across the reply's insertions and deletions.

Each request has an anchor: the last place at which its reply confidently matched its prediction.
A place in the prediction gains bits for each token that matches before it, and loses the bits that
it takes to encode its distance from where the anchor says that the reply should be. So a short
match counts only nearby, and a long one counts anywhere. The draft tokens start at the best place.

Predictions are cut into tiles of one size, and a step scores only the tiles that its requests have.
So the work is in proportion to the predictions' own lengths, whatever else is in the batch.
"""

import math
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from vllm.utils.math_utils import cdiv
from vllm.utils.torch_utils import async_tensor_h2d
from vllm.v1.core.sched.output import NewRequestData
from vllm.v1.worker.gpu.input_batch import InputBatch
from vllm.v1.worker.gpu.states import RequestState

from vllm_ascend_spec.speculation.lookup.matching import match_sizes
from vllm_ascend_spec.speculation.lookup.predicted_tokens import (
    PREDICTION_TILE,
    max_prediction_tiles,
    prediction_of,
)
from vllm_ascend_spec.speculation.lookup.source import Candidates, DraftSource
from vllm_ascend_spec.speculation.proposer import NO_DRAFT, Step
from vllm_ascend_spec.speculation.tensors import count_to, read, spread
from vllm_ascend_spec.speculation.tuner.sources import CONFIDENT_MATCH, Source
from vllm_ascend_spec.upstream.carriers import SaltMarks

_DEPTH = 6  # A match compares so many tokens before the reply's newest.
# A tile starts with a copy of the tokens that a match at its first place reaches back to.
_OVERLAP = 1 + _DEPTH
_BITS_PER_TOKEN = 4  # Each matching token adds this to a place's score.
_BITS_OF_A_SWAP = 1  # This is the score of the guess that one token was replaced by another.
_ANCHORING_MATCH = 3  # A match of so many tokens is confident, and may move the anchor.
_BACKWARD_PENALTY = 3  # Each place behind the anchor adds this much more to the distance.
_NO_SCORE = -1e9


class _Tiles(NamedTuple):
    """The tiles that one step scores, packed in the order of their slots."""

    slots: Tensor  # [tiles]
    places: Tensor  # [tiles, PREDICTION_TILE]; positions in the prediction
    of_slot: Tensor  # [slots, tiles per slot]; where each slot's tiles are among these
    is_real: Tensor  # [slots, tiles per slot]; false where `of_slot` is padding


class _Best(NamedTuple):
    """Each slot's best place in its prediction. Every field is [slots, 1]."""

    score: Tensor
    place: Tensor
    match: Tensor  # So many tokens match before the place.


def _best_places(tiles: _Tiles, matches: Tensor, anchor: Tensor, gap: Tensor) -> _Best:
    """Scores every place of the tiles, and returns each slot's best.

    Each reply has gone on for `gap` tokens since it agreed with its prediction at `anchor`. Both
    are [slots, 1]. `matches` is [tiles, PREDICTION_TILE], and counts the tokens that match before
    each place.
    """
    ahead = (tiles.places - anchor[tiles.slots]).float()
    gap = gap[tiles.slots].float()
    distance = (ahead - gap).abs() - _BACKWARD_PENALTY * ahead.clamp(max=0) + gap.clamp(min=0)
    scores = _BITS_PER_TOKEN * matches.float() - distance.log1p() / math.log(2)
    scores, columns = scores.max(dim=1)
    slot_scores = scores[tiles.of_slot].where(tiles.is_real, _NO_SCORE)  # [slots, tiles per slot]
    score, tile_in_slot = slot_scores.max(dim=1, keepdim=True)
    tile = tiles.of_slot.gather(1, tile_in_slot)
    place = tile_in_slot * PREDICTION_TILE + columns[tile]
    return _Best(score, place, matches[tile, columns[tile]])


class PredictionSource(DraftSource):
    """Drafts from predicted outputs. Each step calls `select`, `follow` and then `candidates`."""

    label = Source.PREDICTION

    def __init__(self, req_states: RequestState, max_k: int) -> None:
        self._states = req_states
        # Beside a lookup, `follow` runs while the histories are marked with their salts.
        self._marks = SaltMarks(req_states.vocab_size)
        slots = req_states.max_num_reqs
        device = req_states.device
        self._tiles_per_slot = max_prediction_tiles(req_states.max_model_len)
        self.max_work = self.max_tiles = slots * self._tiles_per_slot
        shape = (self.max_tiles, _OVERLAP + PREDICTION_TILE)
        # The predictions, with one tile in each row.
        self._tokens = torch.zeros(shape, dtype=torch.int32, device=device)
        # The four columns are the anchor's place in the prediction, its place in the request's
        # history, the start of the reply in that history, and the prediction's length.
        self._progress = torch.zeros(slots, 4, dtype=torch.int32, device=device)
        # Where each slot starts among the selected tiles, like `query_start_loc`.
        self._first_tiles = torch.zeros(slots + 1, dtype=torch.int64, device=device)
        self._selected: dict[int, int] = {}  # `_first_tiles` was made from these tile counts.
        # Slot -> its prediction's number of tiles. An entry stays until the slot is reused.
        self.tile_counts: dict[int, int] = {}
        # The last `follow` left its results in these two.
        self.drafts = torch.full((slots, max_k), NO_DRAFT, dtype=torch.int64, device=device)
        self.is_confident = torch.zeros(slots, 1, dtype=torch.bool, device=device)

    @property
    def is_idle(self) -> bool:
        return not self.tile_counts

    def add_request(self, slot: int, data: NewRequestData) -> None:
        tokens = prediction_of(data.sampling_params)
        if len(tokens) or slot in self.tile_counts:
            self.put(slot, tokens, data.prompt_len)

    def serves(self, batch: InputBatch) -> bool:
        return not self.tile_counts.keys().isdisjoint(batch.idx_mapping_np.tolist())

    def select_work(self, batch: InputBatch) -> int:
        return self.select(batch.idx_mapping_np.tolist())

    def prepare(self, work: int) -> None:
        self.follow(work)

    def candidates(self, step: Step) -> Candidates:
        """Returns what the last `follow` has left."""
        slots = step.input_batch.idx_mapping.long()
        tokens = self.drafts[slots].where(step.num_sampled[:, None] > 0, NO_DRAFT)
        # A weak match lacks one token, so that one of the method's that agrees confirms it.
        return Candidates(tokens, CONFIDENT_MATCH - 1 + self.is_confident[slots].long())

    def put(self, slot: int, tokens: np.ndarray, prompt_len: int) -> None:
        """Uploads a slot's prediction, and resets its anchor. Empty `tokens` clear the slot."""
        self.tile_counts.pop(slot, None)
        async_tensor_h2d([0, prompt_len, prompt_len, len(tokens)], out=self._progress[slot])
        if count := cdiv(len(tokens), PREDICTION_TILE):
            self.tile_counts[slot] = count
            padded = np.pad(tokens, (_OVERLAP, -len(tokens) % PREDICTION_TILE), constant_values=-1)
            windows = np.lib.stride_tricks.sliding_window_view(padded, self._tokens.shape[1])
            first = slot * self._tiles_per_slot
            tiles = windows[::PREDICTION_TILE].copy()
            async_tensor_h2d(tiles, out=self._tokens[first : first + count])

    def select(self, slots: Iterable[int]) -> int:
        """Has `follow` work on the predictions of these slots. Returns their number of tiles."""
        selected = {slot: self.tile_counts[slot] for slot in slots if slot in self.tile_counts}
        if selected != self._selected:
            self._selected = selected
            counts = np.zeros(len(self._first_tiles), dtype=np.int64)
            counts[[slot + 1 for slot in selected]] = list(selected.values())
            async_tensor_h2d(counts.cumsum(), out=self._first_tiles)
        return sum(selected.values())

    def follow(self, tile_count: int) -> None:
        """Moves the anchors, and writes each slot's `drafts` and `is_confident`.

        It reads only the device's state, so a graph may hold it. For that, `tile_count` may exceed
        the number of selected tiles.
        """
        tiles = self._tiles(tile_count)
        # Each is [slots, 1]. `seen` is the anchor's place in the request's history.
        anchor, seen, start, length = self._progress.long().T.contiguous()[..., None].unbind()
        slots = count_to(len(anchor), anchor)[:, None]
        end = self._states.total_len.gpu[:, None].long()
        is_replying = (end > start) & tiles.is_real[:, :1]
        back = end - 1 - count_to(1 + _DEPTH, end)
        tail = self._marks.unmark(read(self._states.all_token_ids.gpu, slots, back))
        tail = tail.where(back >= start, -2)[tiles.slots]  # [tiles, 1 + depth], newest first
        tokens = self._tokens[self._row(tiles.slots, tiles.places[:, 0])]
        within = tiles.places < length[tiles.slots]

        # The newest token may be the one that replaced a rejected draft token, so the anchor is
        # found without it.
        before = match_sizes(tokens, tail[:, 1:], torch.ones_like(tokens, dtype=torch.bool))
        best = _best_places(tiles, before[:, _OVERLAP:] * within, anchor, end - 1 - seen)
        moves = is_replying & (best.score > 0) & (best.match >= _ANCHORING_MATCH)
        anchor = best.place.where(moves, anchor)
        seen = (end - 1).where(moves, seen)
        self._progress.copy_(torch.cat([anchor, seen, start, length], dim=1))

        # The draft tokens follow the best match that includes the newest token.
        with_newest = (before + 1) * (tokens == tail[:, :1])  # These matches end at each place.
        best = _best_places(tiles, with_newest[:, _OVERLAP - 1 : -1] * within, anchor, end - seen)
        just_agreed = end - seen == 1
        in_step = just_agreed & (best.place == anchor + 1)
        is_confident = (best.score > 0) & (in_step | (best.match >= _ANCHORING_MATCH))
        # With no better match, the newest token is taken to have replaced the predicted one.
        swapped = just_agreed & (best.score < _BITS_OF_A_SWAP)
        places = (anchor + 1).where(swapped, best.place) + count_to(self.drafts.shape[1], end)
        found = is_replying & (swapped | (best.score > 0)) & (places < length)
        places = places * found
        drafts = read(self._tokens, self._row(slots, places), places % PREDICTION_TILE + _OVERLAP)
        self.drafts.copy_(drafts.where(found, NO_DRAFT))
        self.is_confident.copy_(is_confident & found[:, :1])

    def _row(self, slots: Tensor, places: Tensor) -> Tensor:
        """Returns the rows of `_tokens` that hold these places of these slots' predictions."""
        return slots * self._tiles_per_slot + places // PREDICTION_TILE

    def _tiles(self, count: int) -> _Tiles:
        firsts = self._first_tiles
        slots, numbers = spread(firsts, count)
        # Padding tiles count as the last slot's, and may run past its end.
        numbers = numbers.clamp(max=self._tiles_per_slot - 1)
        places = numbers[:, None] * PREDICTION_TILE + count_to(PREDICTION_TILE, firsts)
        of_slot = firsts[:-1, None] + count_to(self._tiles_per_slot, firsts)
        return _Tiles(slots, places, of_slot.clamp(max=count - 1), of_slot < firsts[1:, None])
