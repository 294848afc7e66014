"""Mixes draft tokens from other sources with the method's own, request by request.

The sources are the request's predicted output and a suffix lookup. A confident match replaces the
method's tokens. A weaker one becomes confident if the method's tokens agree with it, and any match
fills in where the method has drafted nothing.
"""

from collections.abc import Callable, Iterable, Sequence
from contextlib import nullcontext
from dataclasses import replace
from typing import Any, Protocol

import torch
from torch import Tensor
from vllm.config import VllmConfig
from vllm.v1.core.sched.output import NewRequestData
from vllm.v1.worker.gpu.spec_decode.speculator import BaseSpeculator, DraftModelSpeculator
from vllm.v1.worker.gpu.states import RequestState

from vllm_ascend_spec import upstream
from vllm_ascend_spec.speculation.config import spec_config
from vllm_ascend_spec.speculation.lookup.prediction import PredictionSource
from vllm_ascend_spec.speculation.lookup.source import CONFIDENT_MATCH, Candidates, DraftSource
from vllm_ascend_spec.speculation.lookup.suffix import SuffixSource, hedged
from vllm_ascend_spec.speculation.proposer import NO_DRAFT, Step
from vllm_ascend_spec.speculation.protocol import UNPLANNED, Source, StepPlan
from vllm_ascend_spec.speculation.tensors import leading_count, put_where
from vllm_ascend_spec.upstream import carriers


class MixerGraphs(Protocol):
    def replay_mixer(self, method_tokens: Tensor, prediction_tiles: int) -> Tensor | None:
        """Returns the mixed tokens, or None if this step has no graphs for them."""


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
        # [slots]: how each request's draft tokens were made. It is 0 for the method's own.
        self.origins = torch.zeros_like(req_states.total_len.gpu, dtype=torch.int32)

        beside_a_drafter = isinstance(speculator, DraftModelSpeculator)
        self.predictions = PredictionSource(req_states, self._config.max_k, beside_a_drafter)
        self.lookup: SuffixSource | None = None
        if self._config.with_lookup:
            self.lookup = SuffixSource(vllm_config, req_states)
        # In order of precedence.
        self.sources: list[DraftSource] = [self.predictions, *filter(None, [self.lookup])]

        upstream.decorate(speculator, "propose", self._propose)
        upstream.decorate(speculator, "add_request", self._add_request)
        upstream.decorate(speculator, "on_requests_finished", self._on_requests_finished)
        upstream.decorate(speculator, "reset_state", self._reset_state)

    @property
    def is_idle(self) -> bool:
        return self.lookup is None and not self.predictions.tile_counts

    def use_graphs(self, graphs: MixerGraphs) -> None:
        self._graphs = graphs

    def begin_step(self, plan: StepPlan) -> None:
        self._plan = plan
        for source in self.sources:
            source.begin_step(plan)

    def _add_request(self, original: Callable[..., None], slot: int, data: NewRequestData) -> None:
        original(slot, data)
        had_a_prediction = slot in self.predictions.tile_counts
        for source in self.sources:
            source.add_request(slot, data)
        if had_a_prediction or slot in self.predictions.tile_counts:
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
        tiles = self.predictions.select(batch.idx_mapping_np.tolist())
        # A batch in which no request has a prediction leaves that source out.
        sources = [source for source in self.sources if tiles or source is not self.predictions]
        if not sources:
            return method_tokens
        with self.lookup.salting(batch) if self.lookup else nullcontext():
            replayed = self._graphs.replay_mixer(method_tokens, tiles) if self._graphs else None
            if replayed is not None:
                return replayed
            if tiles:
                self.predictions.follow(tiles)
            return self.mix(step, method_tokens, sources)

    def mix(self, step: Step, method_tokens: Tensor, sources: Sequence[DraftSource]) -> Tensor:
        """Reads only the device's state, so that a graph can hold it."""
        slots = step.input_batch.idx_mapping.long()
        (tokens, match), label = self._best_candidates(step, sources)
        num_own = leading_count(method_tokens >= 0)[:, None]
        agrees = (leading_count(method_tokens == tokens)[:, None] >= num_own) & (num_own > 0)
        if self._drawn_at_random:  # A choice that has seen the draw would bias verification.
            agrees &= ~self._drawn_at_random()[slots, None]
        has_tokens = tokens[:, :1] >= 0
        is_confident = has_tokens & (match + num_own * agrees >= CONFIDENT_MATCH)
        is_used = is_confident | (has_tokens & (num_own == 0))
        tokens = tokens.where(is_confident, hedged(tokens, match))

        # The metrics credit the method with its tokens where a weak lookup only continues them.
        continued = num_own * (agrees & (label == int(Source.LOOKUP)) & (match < CONFIDENT_MATCH))
        origins = carriers.pack_origins(label, is_confident, continued) * is_used
        put_where(self.origins, slots, origins[:, 0], step.num_sampled > 0)
        return tokens.where(is_used, method_tokens)

    def _best_candidates(
        self, step: Step, sources: Sequence[DraftSource]
    ) -> tuple[Candidates, Tensor]:
        """Returns each request's best tokens, and [requests, 1] of their `Source`.

        An earlier source with tokens wins, unless its match is weak and a later one is confident.
        """
        *earlier, last = sources
        best = last.candidates(step)
        label = best.match.new_full(best.match.shape, int(last.label))
        for source in reversed(earlier):
            tokens, match = source.candidates(step)
            wins = (tokens[:, :1] >= 0) & (
                (match >= CONFIDENT_MATCH) | (best.match < CONFIDENT_MATCH)
            )
            best = Candidates(tokens.where(wins, best.tokens), match.where(wins, best.match))
            label = label.where(~wins, int(source.label))
        return best, label
