"""Sets drafts that are copied from text beside a method's own, request by request.

A copy comes from the request's predicted output, or from a suffix lookup. A sure one replaces the
method's drafts, and a weaker one is sure once they agree with it. Any fills in for missing drafts.
"""

from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from vllm.utils.math_utils import next_power_of_2

from vllm_ascend_spec.speculation.lookup import predicted_tokens as copies
from vllm_ascend_spec.speculation.lookup.predicted_tokens import Source
from vllm_ascend_spec.speculation.lookup.prediction import Predictions
from vllm_ascend_spec.speculation.lookup.suffix import SuffixProposer, hedged
from vllm_ascend_spec.speculation.proposer import NO_DRAFT, Step
from vllm_ascend_spec.speculation.tensors import leading_count, put_where

SURE_MATCH = 6  # tokens


class DraftMixer:
    graphs: Any = None  # the runner's, once it has captured them
    passes: int | None = None  # the most drafts that the scheduler wants of the method in this step

    def __init__(self, vllm_config: Any, req_states: Any, beside_a_model: bool) -> None:
        self._states, self._ceiling = req_states, vllm_config.num_speculative_tokens
        self._beside_a_model = beside_a_model
        self._token_mask = next_power_of_2(req_states.vocab_size) - 1
        self._most_passes = copies.most_passes(vllm_config)
        self.predictions = Predictions(req_states, self._ceiling, self._token_mask)
        self.lookup: SuffixProposer | None = None
        if copies.looks_up_too(vllm_config):
            self.lookup = SuffixProposer(vllm_config, req_states.device, req_states)
        # [slots]: each one's `Origin`, packed.
        self.origins = torch.zeros_like(req_states.total_len.gpu, dtype=torch.int32)
        # Gives [slots] of whether the method's drafts are drawn at random, if any can be.
        self.are_drawn: Callable[[], Tensor] | None = None

    @property
    def is_idle(self) -> bool:
        return not (self.lookup or self.predictions.tile_counts)

    def add_request(self, slot: int, data: Any) -> None:
        tokens = copies.prediction_of(data.sampling_params)
        if len(tokens) or slot in self.predictions.tile_counts:
            self.predictions.put(slot, tokens, data.prompt_len)
            self.origins[slot : slot + 1].zero_()
        if self.lookup:
            self.lookup.add_request(slot, data)

    def on_requests_finished(self, finished: Iterable[str]) -> None:
        if self.lookup:
            self.lookup.on_requests_finished(finished)

    def reset_state(self) -> None:
        if self.lookup:
            self.lookup.reset_state()

    def propose(self, step: Step, own_drafts: Callable[[Step], Tensor]) -> Tensor:
        batch, wanted = step.input_batch, step.num_speculative_tokens
        planned = wanted if self.passes is None or step.dummy_run else self.passes
        own = own_drafts(
            replace(step, num_speculative_tokens=min(wanted, planned, self._most_passes))
        )
        if missing := self._ceiling - own.shape[1]:
            own = torch.cat([own, own.new_full((len(own), missing), NO_DRAFT)], dim=1)
        if step.dummy_run and self.lookup and batch.num_reqs:
            self.lookup.dummy_run(step)
        if step.dummy_run or not (wanted and batch.num_reqs):
            return own
        tiles = self.predictions.select(batch.idx_mapping_np.tolist())
        if not (tiles or self.lookup):
            return own

        def mixed(*batch: Any) -> Tensor:
            if keys := self.graphs and self.graphs.graphs_of_copies(tiles):
                return self.graphs.copy(keys, own)
            if tiles:
                self.predictions.follow(tiles)
            return self.mix(step, own, has_predictions=bool(tiles))

        return self.lookup.salted.propose(mixed, batch) if self.lookup else mixed()

    def mix(self, step: Step, own: Tensor, has_predictions: bool) -> Tensor:
        """Reads only the device's state, so a graph may hold it."""
        slots = step.input_batch.idx_mapping.long()
        copy, match, is_predicted = self._best_copies(step, has_predictions)
        count = leading_count(own >= 0)[:, None]
        agrees = (leading_count(own == copy)[:, None] >= count) & (count > 0)
        if self.are_drawn:  # verification would be biased by a choice that has seen the draw
            agrees &= ~self.are_drawn()[slots, None]
        has_copy = copy[:, :1] >= 0
        is_sure = has_copy & (match + count * agrees >= SURE_MATCH)
        is_used = is_sure | (has_copy & (count == 0))
        copy = copy.where(is_sure, hedged(copy, match))

        source = int(Source.LOOKUP) + (Source.PREDICTION - Source.LOOKUP) * is_predicted.long()
        extended = count * (agrees & ~is_predicted & (match < SURE_MATCH))
        origins = source * copies.A_SOURCE + is_sure * copies.A_SURE_COPY
        origins = (origins + extended * copies.AN_OWN_DRAFT) * is_used
        put_where(self.origins, slots, origins[:, 0], step.num_sampled > 0)
        return copy.where(is_used, own)

    def _best_copies(self, step: Step, has_predictions: bool) -> tuple[Tensor, Tensor, Tensor]:
        """The drafts, and [requests, 1] each: the match's length, and whether it is predicted."""
        found = self.lookup and self._look_up(self.lookup, step)
        if found and not has_predictions:
            return *found, torch.zeros_like(found[1], dtype=torch.bool)
        slots = step.input_batch.idx_mapping.long()
        copy = self.predictions.drafts[slots].where(step.num_sampled[:, None] > 0, NO_DRAFT)
        is_sure = self.predictions.is_sure[slots]
        is_predicted = copy[:, :1] >= 0
        # One draft that agrees confirms a guess. Another lookup's short match must not outrank it.
        match = SURE_MATCH - (~is_sure).long() * int(self._beside_a_model)
        if not found:
            return copy, match, is_predicted
        is_predicted &= is_sure | (found[1] < SURE_MATCH)
        return copy.where(is_predicted, found[0]), match.where(is_predicted, found[1]), is_predicted

    def _look_up(self, lookup: SuffixProposer, step: Step) -> tuple[Tensor, Tensor]:
        drafts = lookup.draft_eagerly(replace(step, num_speculative_tokens=self._ceiling))
        unsalted = drafts.where(drafts < 0, drafts & self._token_mask)
        return unsalted, lookup.match_sizes(step.input_batch)[:, None].long()
