"""Captures and replays a decode step as a sequence of graphs.

Four graphs prepare the inputs, run the target, verify, and make the next draft tokens. One more
follows for each of the draft mixer's sources that serves the step (source_graphs.py).

Each graph is a capture of the code that an eager step runs, so any one of them can be replaced by
that code in a given step.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from enum import Enum, auto
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor
from vllm.config import CUDAGraphMode
from vllm.v1.core.sched.output import GrammarOutput
from vllm.v1.worker.gpu.attn_utils import build_slot_mappings_by_layer
from vllm.v1.worker.gpu.cudagraph_utils import (
    BatchExecutionDescriptor,
    CudaGraphManager,
    ModelCudaGraphManager,
)
from vllm.v1.worker.gpu.input_batch import InputBatch
from vllm.v1.worker.gpu.model_runner import BatchReqState, GPUModelRunner
from vllm.v1.worker.gpu.sample.output import SamplerOutput
from vllm.v1.worker.gpu.spec_decode.utils import get_drafter_hidden_states

from vllm_ascend_spec.ascend.attention.paged.metadata import metadata_for_graph
from vllm_ascend_spec.ascend.graphs.padded_batch import PaddedBatch
from vllm_ascend_spec.ascend.graphs.shapes import GraphShape, GraphShapes
from vllm_ascend_spec.ascend.graphs.source_graphs import SourceGraph, SourceGraphs
from vllm_ascend_spec.ascend.graphs.verification import Verification, VerificationGraphs
from vllm_ascend_spec.ascend.transfer.settings import EXAMPLE, connector_of
from vllm_ascend_spec.logs import logger
from vllm_ascend_spec.speculation.captured import CapturedProposer
from vllm_ascend_spec.speculation.lookup.source import DraftSource
from vllm_ascend_spec.speculation.proposer import NO_DRAFT, Step
from vllm_ascend_spec.speculation.protocol import Agreement
from vllm_ascend_spec.upstream import releases


class Stage(Enum):
    TARGET = auto()
    INPUTS = auto()
    VERIFICATION = auto()
    DRAFTS = auto()
    SOURCES = auto()


@dataclass(frozen=True, kw_only=True)
class Key(BatchExecutionDescriptor):
    """Identifies one graph."""

    stage: Stage
    shape: GraphShape
    variant: Any  # By stage: the width, the Verification, or the SourceGraph.
    draft_steps: int  # The number of draft tokens that a drafting graph makes.


@cache
def _key(stage: Stage, shape: GraphShape, variant: Any, draft_steps: int = 0) -> Key:
    sizes = shape.tokens, shape.requests, shape.drafts + 1
    return Key(
        CUDAGraphMode.FULL,
        *sizes,
        stage=stage,
        shape=shape,
        variant=variant,
        draft_steps=draft_steps,
    )


def _source_key(graph: SourceGraph) -> Key:
    return _key(Stage.SOURCES, GraphShape(graph.requests, 0), graph)


_INPUTS = _key(Stage.INPUTS, GraphShape(1, 0), 0)
_NO_REQUESTS = np.zeros(0, dtype=int)
_COUNT_WORDS = 3  # So many int64 hold a request's five int32 counts.


class StepGraphs(ModelCudaGraphManager):
    """Replaces vLLM's graph manager, and holds the graphs of every stage.

    In each step the runner calls `choose`, `prepare_inputs`, `run_fullgraph` and `verify`. Then the
    proposer calls `replay_drafting`, and the draft mixer calls `replay_mixer`.
    """

    _capture_mem_samples: Any

    def __init__(self, runner: Any) -> None:
        """`runner` is the `AscendRunner`, whose module imports this one."""
        config = runner.vllm_config
        self._runner = runner
        self.shapes = GraphShapes(config)
        self._ceiling = config.num_speculative_tokens
        # The example connector loads a prompt's KV cache only within an eager forward pass.
        self._takes_last_prompt_tokens = connector_of(config) != EXAMPLE
        self._proposer = runner.speculator
        if not isinstance(self._proposer, CapturedProposer) or not self._proposer.takes_graphs:
            self._proposer = None
        # [requests, ceiling]; the method's draft tokens
        self._drafts = torch.full(
            (runner.max_num_reqs, self._ceiling), NO_DRAFT, dtype=torch.int64, device=runner.device
        )
        # Only the last pipeline stage has a mixer and a sampler.
        spare = self.shapes.budget - self.shapes.count
        self._sources: SourceGraphs | None = None
        if runner.mixer is not None:
            spare += self.shapes.mixing_count
            self._sources = SourceGraphs(runner.mixer, self.shapes, self._drafts, spare)
            spare -= len(self._sources.all)
        if runner.sampler is not None:
            self._verifications = VerificationGraphs(self.shapes.all, runner.sampler.rule, spare)
        super().__init__(config, runner.device, CUDAGraphMode.FULL_DECODE_ONLY, {1: 1})
        self.batch = PaddedBatch(runner, self.shapes.all)
        self.target: Key | None = None  # The target's graph in this step, or None to run eagerly.
        self._state: BatchReqState | None = None  # This step's requests.
        self._width = self.shapes.widths[0]  # This step's width.
        self._own_shape = GraphShape(0, 0)  # This step's number of requests and its longest draft.
        self._largest_shape = self._own_shape  # The same, over all ranks that share experts.
        self._agreed_k: int | None = None  # It is set if those ranks draft in lockstep.

        # Verification leaves its results here, for later graphs and for the host.
        size = self.max_num_reqs * (_COUNT_WORDS + self._ceiling + 1)
        self._results = torch.zeros(size, dtype=torch.int64, device=self.device)
        self._counts, self._tokens = self._counts_and_tokens(self._results)

    def _counts_and_tokens(self, results: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the two parts of the results, which share a buffer so that one launch copies it.

        The counts are [5, requests]: of sampled tokens, rejected tokens, NaNs, and draft tokens
        made and verified. The tokens are a flat [requests, width], whose width depends on the step.
        """
        start = self.max_num_reqs * _COUNT_WORDS
        return results[:start].view(torch.int32).view(-1, self.max_num_reqs)[:5], results[start:]

    def _init_candidates(self) -> None:
        self._capture_descs = {
            CUDAGraphMode.FULL: [key for group in self._capture_groups() for key in group]
        }

    def _capture_groups(self) -> list[list[Key]]:
        """Returns all keys in the order of capture, grouped by stage and variant.

        The largest graphs come first, so that later ones reuse their memory.
        """
        shapes = sorted(self.shapes.all, key=lambda shape: -shape.tokens)
        widths = self.shapes.widths[::-1]
        groups = [[_key(Stage.TARGET, shape, width) for shape in shapes] for width in widths]
        groups.append([_INPUTS])
        if self._runner.sampler is not None:
            for kind, of_kind in self._verifications.shapes_by_kind().items():
                groups.append([_key(Stage.VERIFICATION, shape, kind) for shape in of_kind])
        by_requests = [shape for shape in shapes if not shape.drafts]
        if self._proposer is not None:
            kinds = [(shape, self._ceiling) for shape in by_requests]
            if self.shapes.has_draft_steps:
                kinds = [
                    (shape, n) for shape in shapes for n in self.shapes.draft_steps_at(shape)[::-1]
                ]
            groups += [[_key(Stage.DRAFTS, s, width, n) for s, n in kinds] for width in widths]
        if self._sources is not None:
            groups += [list(map(_source_key, group)) for group in self._sources.groups]
        return groups

    def capture(self, *args: Any, **kwargs: Any) -> None:
        every_key = self._capture_descs
        samples = self._capture_mem_samples
        if self.shapes.is_thinned:
            logger.info_once(
                "To stay within %d graphs, some sizes of batch or draft lengths are padded to the "
                "next. Draft length -> the numbers of requests with a graph: %s.",
                self.shapes.budget,
                str(self.shapes.sizes),
            )
        for group in self._capture_groups():
            stage, variant = group[0].stage, group[0].variant
            self._capture_descs = {CUDAGraphMode.FULL: group}
            label = f"Capturing graphs of {stage.name.lower()}"
            if stage is Stage.TARGET:
                with metadata_for_graph(variant):
                    super().capture(*args, **kwargs, progress_bar_desc=label)
            else:
                self.batch.upload(_NO_REQUESTS, _NO_REQUESTS)
                self.batch.fill()
                CudaGraphManager.capture(self, self._work_of, label)
            # When it profiles memory, vLLM extrapolates from the first group's samples. It counts
            # the memory of the other groups in full, so each of them captures only its largest
            # graph.
            if samples is not None:
                self._capture_mem_samples = None
                self._max_full_descs_to_capture = 1
        self._capture_descs = every_key
        if samples is not None:  # These graphs are thrown away, and must not be kept alive.
            return
        if self._proposer is not None:
            self._proposer.use_graphs(self)
        if self._runner.mixer is not None:
            self._runner.mixer.use_graphs(self)

    def _work_of(self, key: Key) -> Callable[[CUDAGraphMode], None]:
        """Returns the function to capture for a key of any stage but the target's."""
        if key.stage is Stage.INPUTS:
            return lambda mode: self.batch.fill()
        if key.stage is Stage.DRAFTS:
            return lambda mode: self._draft(key.shape, key.variant, key.draft_steps)
        if key.stage is Stage.SOURCES:
            return lambda mode: self._mix(key.shape, key.variant)
        return lambda mode: self._verify(key.shape, key.variant)

    def _verify(self, shape: GraphShape, kind: Verification) -> None:
        """Computes the logits, verifies the draft tokens, and updates the requests' state."""
        runner = self._runner
        batch = self.batch.padded(shape, self.shapes.widths[0])
        logits = runner.model_state.compute_sample_logits(self.hidden_states[: shape.tokens])
        draft_logits = runner.speculator.draft_logits if shape.drafts else None
        output = runner.sampler.sample_in_graph(logits, batch, draft_logits, kind.edits, kind.mode)
        tokens = output.sampled_token_ids
        outcome = (output.num_sampled, output.num_rejected)
        drafted = runner.count_drafts(batch, with_origins=True)
        for kept, counts in zip(self._counts, (*outcome, output.num_nans, *drafted), strict=True):
            if counts is not None:
                kept[: shape.requests] = counts
        self._tokens[: tokens.numel()].view_as(tokens).copy_(tokens)
        GPUModelRunner.postprocess_sampled(
            runner, batch.slots, tokens, *outcome, batch.query_start_loc
        )

    @contextmanager
    def _step(
        self, shape: GraphShape, width: int, wanted: int, attends: bool = True
    ) -> Iterator[Step]:
        """Yields the `Step` that a proposer or the draft mixer sees, built on the fixed buffers."""
        runner = self._runner
        batch = self.batch.padded(shape, width)
        states = runner.req_states
        sampling = runner.sampler.sampling_states
        cache = runner.kv_cache_config
        tables, slots = self.batch.blocks_of(batch)
        # A head reads the hidden states of several layers. Earlier pipeline stages send theirs.
        sent = runner.pp_handler.upstream_aux_keys if runner.pp_handler else ()
        layers = [*(runner.intermediate_tensors[key] for key in sent), *self.aux_hidden_states]
        with metadata_for_graph(width), runner.draft_context():
            sampled, rejected = self._counts[:2, : shape.requests] * (batch.slots >= 0)
            yield Step(
                input_batch=batch,
                attn_metadata=runner.model_state.prepare_attn(
                    batch, CUDAGraphMode.NONE, tables, slots, runner.attn_groups, cache
                )
                if attends
                else None,
                slot_mappings=build_slot_mappings_by_layer(slots, cache),
                last_hidden_states=get_drafter_hidden_states(
                    runner.model, self.hidden_states[: shape.tokens]
                ),
                aux_hidden_states=[aux[: shape.tokens] for aux in layers] or None,
                num_sampled=sampled,
                num_rejected=rejected,
                last_sampled=states.last_sampled_tokens,
                next_prefill_tokens=states.next_prefill_tokens,
                temperature=releases.draft_temperature(sampling).gpu,
                seeds=sampling.seeds.gpu,
                num_speculative_tokens=wanted,
            )

    def _draft(self, shape: GraphShape, width: int, draft_steps: int) -> None:
        with self._step(shape, width, draft_steps) as step:
            drafts = self._proposer.draft_eagerly(step)
            self._drafts[: shape.requests, : drafts.shape[1]] = drafts

    def _mix(self, shape: GraphShape, graph: SourceGraph) -> None:
        assert self._sources is not None
        with self._step(shape, graph.width, self._ceiling, attends=False) as step:
            self._sources.run(graph, step)

    def prefilled_rows(self, state: BatchReqState) -> int:
        """Returns the rows of prompts that keep a step off the graphs.

        A request with only its last prompt token left, as each is when it arrives at a decode node,
        runs as a decode.
        """
        if not state.has_prefill:
            return 0
        is_prefill = state.is_prefilling_np
        if self._takes_last_prompt_tokens:
            computed = state.num_computed_prefill_tokens_np
            is_prefill = is_prefill & ((computed == 0) | (computed + 1 < state.prefill_len_np))
        return int(state.num_scheduled_tokens[is_prefill].sum())

    def choose(self, state: BatchReqState | None) -> None:
        """Sets `target` to the graph for a step's requests, if they all decode and one fits."""
        self.target = None
        self._state = state
        self._width = self.shapes.widths[0]
        if state is not None and not self.prefilled_rows(state):
            rows = state.num_scheduled_tokens
            computed = self._runner.req_states.num_computed_tokens_np[state.idx_mapping_np]
            # The width leaves room for the draft steps too, so that it serves the whole step.
            self._width = self.shapes.width(int(computed.max()) + 2 * (self._ceiling + 1))
            self._own_shape = GraphShape(len(rows), int(rows.max()) - 1)
            self._choose_target(self._own_shape)

    def follow(self, agreement: Agreement, drafts_in_lockstep: bool) -> None:
        """Picks the graph that all data-parallel ranks take, in place of this rank's own."""
        self._agreed_k = agreement.k if drafts_in_lockstep else None
        largest = GraphShape(agreement.max_requests, agreement.max_verified)
        self._choose_target(None if agreement.max_prefilled else largest)

    def _choose_target(self, largest: GraphShape | None) -> None:
        self.target = None
        if largest and self._graphs_captured and (shape := self.shapes.fit(*largest)):
            self.target = _key(Stage.TARGET, shape, self._width)
            self._largest_shape = largest

    def run_idle(self) -> None:
        """Runs a step of padding alone, for other ranks that need this rank's experts."""
        self.batch.upload(_NO_REQUESTS, _NO_REQUESTS)
        kv_lens = np.array([self._ceiling + 2])
        self.graphs[_INPUTS].replay()
        self.graphs[self.target].replay(kv_lens)
        if self._agreed_k is None:
            return
        proposer = self._runner.speculator
        if key := self._proposer and self._drafting_graph(self._agreed_k):
            return self.graphs[key].replay(kv_lens)
        with self._step(GraphShape(1, 0), self._width, self._agreed_k) as step:
            proposer.propose(**vars(step) | {"dummy_run": True})

    def dispatch(self, *args: Any, **kwargs: Any) -> BatchExecutionDescriptor:
        return self.target or super().dispatch(*args, **kwargs)

    def prepare_inputs(self, is_structured: bool) -> InputBatch:
        batch = self.batch.real(self._state, is_structured)
        self.graphs[_INPUTS].replay()
        return batch

    def run_fullgraph(self, desc: BatchExecutionDescriptor) -> Any:
        """Replays the target, and returns its hidden states without the padding rows."""
        output = super().run_fullgraph(desc)
        assert self._state is not None
        rows = slice(self._state.num_tokens)
        if isinstance(output, tuple):
            return output[0][rows], [aux[rows] for aux in output[1]]
        return output[rows]

    def verify(
        self, batch: InputBatch, grammar: GrammarOutput | None
    ) -> tuple[SamplerOutput, tuple[Tensor | None, Tensor | None]] | None:
        """Replays verification, which also updates the requests' state.

        Returns the sampler's output, and each request's counts of draft tokens made and verified.
        Returns None if no graph serves the batch.
        """
        assert self.target is not None
        shape = self.shapes.fit(*self._own_shape) or self.target.shape
        sampler, slots, requests = self._runner.sampler, batch.idx_mapping_np, batch.num_reqs
        needed = Verification(sampler.edits_of(slots, grammar is not None), sampler.mode_of(slots))
        if (kind := self._verifications.fit(shape, needed)) is None:
            return None
        if kind.edits:
            sampler.grammar_masks.upload(batch, grammar)
        self.graphs[_key(Stage.VERIFICATION, shape, kind)].replay()
        # The results are cloned, because the host may still be reading them during the next step.
        width = self._ceiling + 1 if self._own_shape.drafts else 1
        counts, tokens = self._counts_and_tokens(self._results.clone())
        tokens = tokens[: requests * width].view(requests, width)
        sampled, rejected = counts[:2, :requests].unbind()
        # Only the host reads the other counts, and vLLM would take a launch to copy each. The event
        # that it records after its own copies also covers this one.
        nans, made, verified = counts[2:].to("cpu", non_blocking=True)[:, :requests].unbind()
        output = SamplerOutput(tokens, None, nans, sampled, rejected)
        return output, (made, verified) if self._own_shape.drafts else (None, None)

    def store_eager_counts(self, num_sampled: Tensor, num_rejected: Tensor) -> None:
        """Stores the counts of an eager verification where the drafting graph reads them."""
        self._counts[0, : len(num_sampled)] = num_sampled
        self._counts[1, : len(num_rejected)] = num_rejected

    def _drafting_graph(self, wanted: int) -> Key | None:
        batch = self._own_shape if self._agreed_k is None else self._largest_shape
        wanted = min(wanted, self.shapes.method_k)
        if not (shape := self.target and self.shapes.fit_proposer(*batch, wanted)):
            return None
        in_draft_steps = self.shapes.has_draft_steps
        draft_steps = self.shapes.draft_steps(shape, wanted) if in_draft_steps else self._ceiling
        return _key(Stage.DRAFTS, shape, self._width, draft_steps)

    def replay_mixer(self, method_tokens: Tensor, works: dict[DraftSource, int]) -> Tensor | None:
        """Returns [requests, ceiling]: the mixed draft tokens, or None if no graph fits."""
        assert self._sources is not None
        if not (self.target and self.shapes.fit(self._own_shape.requests, 0)):
            return None
        if not (graphs := self._sources.fit(works, self._width)):
            return None
        drafts = self._sources.load(method_tokens, set(works))
        for graph in graphs:
            self.graphs[_source_key(graph)].replay()
        return drafts

    def replay_drafting(self, step: Step) -> Tensor | None:
        """Returns [requests, ceiling]: the method's draft tokens, or None if no graph fits."""
        if (key := self._drafting_graph(step.num_speculative_tokens)) is None:
            return None
        batch = step.input_batch
        # A block drafter runs this many rows, however few draft tokens are wanted.
        reach = self._ceiling + 1
        self.graphs[key].replay(batch.num_computed_tokens_np + batch.num_scheduled_tokens + reach)
        drafts = self._drafts[: batch.num_reqs]
        if step.num_speculative_tokens < key.draft_steps:
            drafts[:, step.num_speculative_tokens :] = NO_DRAFT
        return drafts
