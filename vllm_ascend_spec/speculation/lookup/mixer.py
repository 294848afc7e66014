"""Mixes draft tokens from other sources with the method's own, request by request.

Each request takes the tokens of the source with the best record at the length of its match, and the
method counts as one of them. A weaker source may still continue the method's tokens if they agree
with it, and any source fills in where the method has drafted nothing.
"""

from collections.abc import Callable, Iterable, Sequence
from contextlib import nullcontext
from dataclasses import replace
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor
from vllm.config import VllmConfig
from vllm.utils.torch_utils import async_tensor_h2d
from vllm.v1.core.sched.output import NewRequestData
from vllm.v1.worker.gpu.spec_decode.speculator import BaseSpeculator
from vllm.v1.worker.gpu.states import RequestState

from vllm_ascend_spec import upstream
from vllm_ascend_spec.speculation.config import reason_for_no_drafter, spec_config
from vllm_ascend_spec.speculation.lookup.corpus import CorpusSource
from vllm_ascend_spec.speculation.lookup.grammar import GrammarSource, yields_to
from vllm_ascend_spec.speculation.lookup.prediction import PredictionSource
from vllm_ascend_spec.speculation.lookup.proposer import LookupProposer
from vllm_ascend_spec.speculation.lookup.source import Candidates, DraftSource
from vllm_ascend_spec.speculation.lookup.suffix import SuffixSource
from vllm_ascend_spec.speculation.proposer import NO_DRAFT, Step
from vllm_ascend_spec.speculation.protocol import UNPLANNED, StepPlan
from vllm_ascend_spec.speculation.tensors import leading_count, put_where
from vllm_ascend_spec.speculation.tuner.sources import (
    CONFIDENT_MATCH,
    LONGEST_MATCH,
    MATCHES,
    Source,
    first_chances,
)
from vllm_ascend_spec.upstream import carriers


class MixerGraphs(Protocol):
    def replay_mixer(self, method_tokens: Tensor, works: dict[DraftSource, int]) -> Tensor | None:
        """Returns the mixed tokens, or None if this step has no graphs for its sources' work."""


class Offer(NamedTuple):
    """Each request's tokens from some source. All fields but the first are [requests, 1]."""

    tokens: Tensor  # [requests, max_k]
    match: Tensor
    label: Tensor  # The `Source`.
    chance: Tensor  # By that source's record. It is negative where there are no tokens.


class DraftMixer:
    """Wraps the methods of one speculator, so that the runner goes on calling only that."""

    def __init__(
        self,
        vllm_config: VllmConfig,
        speculator: BaseSpeculator,
        req_states: RequestState,
        drawn_at_random: Callable[[], Tensor] | None,
    ) -> None:
        """`drawn_at_random` gives [slots] of whether the method samples a request's draft tokens.
        It is None if the method never does."""
        self._config = spec_config(vllm_config)
        self._drawn_at_random = drawn_at_random
        self._plan = UNPLANNED
        self._graphs: MixerGraphs | None = None
        self._kept: dict[DraftSource, Candidates] = {}  # It is set during `mix_kept`.
        # [slots]: how each request's draft tokens were made. It is 0 for the method's own.
        self.origins = torch.zeros_like(req_states.total_len.gpu, dtype=torch.int32)
        self._slots_with_origins: set[int] = set()  # In any other slot, `origins` is 0.
        # [slots]: the matches of a method that is a lookup, if it tells them.
        self._own_matches = speculator.matches if isinstance(speculator, LookupProposer) else None
        self._first_chances = first_chances(reason_for_no_drafter(vllm_config) is None)
        self._uploaded_chances = self._first_chances
        self._chances = req_states.total_len.gpu.new_tensor(list(self._first_chances)).float()

        self.predictions = PredictionSource(req_states, self._config.max_k)
        self.lookup: SuffixSource | None = None
        if self._config.with_lookup:
            self.lookup = SuffixSource(vllm_config, req_states)
        self.grammar = GrammarSource(req_states, self._config.max_k)
        # Of sources with equal records, the earlier one wins.
        self.sources: list[DraftSource] = [self.predictions, *filter(None, [self.lookup])]
        if corpus := self._config.corpus:
            self.sources.append(CorpusSource(corpus, req_states, self._config.max_k))
        self.sources.append(self.grammar)  # `_best_offer` needs it to come last.

        upstream.decorate(speculator, "propose", self._propose)
        upstream.decorate(speculator, "add_request", self._add_request)
        upstream.decorate(speculator, "on_requests_finished", self._on_requests_finished)
        upstream.decorate(speculator, "reset_state", self._reset_state)

    @property
    def is_idle(self) -> bool:
        return all(source.is_idle for source in self.sources)

    @property
    def tells_origins(self) -> bool:
        return self._own_matches is not None or not self.is_idle

    def origins_of(self, slots: Tensor) -> Tensor:
        """Returns [requests] of what `carriers.add_origins` takes."""
        origins = self.origins[slots]
        if self._own_matches is None:
            return origins
        return origins.where(origins > 0, carriers.pack_match(self._own_matches[slots]))

    def use_graphs(self, graphs: MixerGraphs) -> None:
        self._graphs = graphs

    def begin_step(self, plan: StepPlan) -> None:
        self._plan = plan
        for source in self.sources:
            source.begin_step(plan)

    def _add_request(self, original: Callable[..., None], slot: int, data: NewRequestData) -> None:
        original(slot, data)
        for source in self.sources:
            source.add_request(slot, data)
        if slot in self._slots_with_origins:
            self._slots_with_origins.remove(slot)
            self.origins[slot : slot + 1].zero_()

    def _on_requests_finished(self, original: Callable[..., None], finished: Iterable[str]) -> None:
        for source in self.sources:
            source.on_requests_finished(finished)
        original(finished)

    def _reset_state(self, original: Callable[[], None]) -> None:
        original()
        for source in self.sources:
            source.reset_state()

    def _propose(self, original: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
        if self.is_idle:
            return original(*args, **kwargs)
        if kwargs.get("num_speculative_tokens") is None:
            kwargs["num_speculative_tokens"] = self._config.method_k
        with torch.inference_mode():
            step = Step(*args, **kwargs)
            return self._mixed_tokens(step, self._method_tokens(original, step))

    def _draft_steps(self, step: Step) -> int:
        """Returns how many of the step's draft tokens the method is to make itself."""
        k = min(step.num_speculative_tokens, self._config.method_k)
        if self._plan.draft_steps is None or step.dummy_run:
            return k
        return min(k, self._plan.draft_steps)

    def _method_tokens(self, propose: Callable[..., Tensor], step: Step) -> Tensor:
        """Returns [requests, max_k] of the method's own draft tokens."""
        tokens = propose(**vars(replace(step, num_speculative_tokens=self._draft_steps(step))))
        if missing := self._config.max_k - tokens.shape[1]:
            tokens = torch.cat([tokens, tokens.new_full((len(tokens), missing), NO_DRAFT)], dim=1)
        return tokens

    def _mixed_tokens(self, step: Step, method_tokens: Tensor) -> Tensor:
        batch = step.input_batch
        if step.dummy_run and self.lookup and batch.num_reqs:
            self.lookup.proposer.dummy_run(step)
        if step.dummy_run or not (step.num_speculative_tokens and batch.num_reqs):
            return method_tokens
        if not (sources := [source for source in self.sources if source.serves(batch)]):
            return method_tokens
        self._slots_with_origins.update(batch.idx_mapping_np.tolist())
        self._upload_chances()
        works = {source: source.select_work(batch) for source in sources}
        with self.lookup.salting(batch) if self.lookup else nullcontext():
            replayed = self._graphs.replay_mixer(method_tokens, works) if self._graphs else None
            if replayed is not None:
                return replayed
            for source, work in works.items():
                source.prepare(work)
            return self.mix(step, method_tokens, sources)

    def _upload_chances(self) -> None:
        if (chances := self._plan.chances or self._first_chances) != self._uploaded_chances:
            self._uploaded_chances = chances
            async_tensor_h2d(np.array(list(chances), dtype=np.float32), out=self._chances)

    def mix_kept(
        self, step: Step, method_tokens: Tensor, kept: dict[DraftSource, Candidates]
    ) -> Tensor:
        """Mixes candidates that these sources have found already, each in a graph of its own."""
        with upstream.temporarily(self, _kept=kept):
            return self.mix(step, method_tokens, list(kept))

    def mix(self, step: Step, method_tokens: Tensor, sources: Sequence[DraftSource]) -> Tensor:
        """Reads only the device's state, so that a graph can hold it."""
        slots = step.input_batch.idx_mapping.long()
        tokens, match, label, chance = self._best_offer(step, sources)
        num_own = leading_count(method_tokens >= 0)[:, None]
        agrees = leading_count(method_tokens == tokens)[:, None] >= num_own
        if self._drawn_at_random:  # A choice that has seen the draw would bias verification.
            agrees &= ~self._drawn_at_random()[slots, None]
        is_confident = match + num_own * agrees >= CONFIDENT_MATCH
        own_chance = self._chances[:1]
        if self._own_matches is not None:
            own_chance = self._chances[self._own_matches[slots, None]]
        is_better = (chance >= own_chance) | (agrees & is_confident) | (num_own == 0)
        is_used = is_better & (tokens[:, :1] >= 0)
        if self.grammar in sources:
            is_drawn = self._drawn_at_random()[slots, None] if self._drawn_at_random else None
            yields = yields_to(method_tokens, own_chance, tokens, is_drawn, self._config.method_k)
            is_used &= ~(yields & (label == int(Source.GRAMMAR)))

        # The method is credited with its tokens where a weak lookup only continues them.
        continued = num_own * (agrees & (label == int(Source.LOOKUP)) & (match < CONFIDENT_MATCH))
        origins = carriers.pack_origins(label, is_confident, continued, match) * is_used
        put_where(self.origins, slots, origins[:, 0], step.num_sampled > 0)
        return tokens.where(is_used, method_tokens)

    def _best_offer(self, step: Step, sources: Sequence[DraftSource]) -> Offer:
        """Returns each request's tokens from the source whose first is likeliest to be right."""
        best, *others = (self._offer(step, source) for source in sources)
        for source, other in zip(sources[1:], others, strict=True):
            wins = other.chance > best.chance
            if source is self.grammar:
                wins &= ~yields_to(best.tokens, best.chance, other.tokens)
            best = Offer._make(new.where(wins, old) for new, old in zip(other, best, strict=True))
        return best

    def _offer(self, step: Step, source: DraftSource) -> Offer:
        tokens, match = self._kept.get(source) or source.candidates(step)
        match = match.clamp(1, LONGEST_MATCH)
        chance = self._chances[source.label * MATCHES :][match].where(tokens[:, :1] >= 0, -1)
        return Offer(tokens, match, match.new_full(match.shape, int(source.label)), chance)
