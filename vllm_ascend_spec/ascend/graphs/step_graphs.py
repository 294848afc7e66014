"""A decode step as four graphs: its inputs, the target, verification, and the next drafts. A fifth
follows the requests' predictions, if any has one, and another looks drafts up beside a drafter.
The last of these two to run sets the copied drafts beside the method's own.

Each graph is a capture of the code that an eager step runs, so any one can give way to that code.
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
from vllm.v1.worker.gpu.attn_utils import build_slot_mappings_by_layer
from vllm.v1.worker.gpu.cudagraph_utils import (
    BatchExecutionDescriptor,
    CudaGraphManager,
    ModelCudaGraphManager,
)
from vllm.v1.worker.gpu.model_runner import GPUModelRunner
from vllm.v1.worker.gpu.sample.output import SamplerOutput
from vllm.v1.worker.gpu.spec_decode.utils import get_drafter_hidden_states

from vllm_ascend_spec.ascend.attention.paged.metadata import metadata_for_graph
from vllm_ascend_spec.ascend.graphs.padded_batch import PaddedBatch
from vllm_ascend_spec.ascend.graphs.shapes import GraphShapes, Padded
from vllm_ascend_spec.ascend.limits import MAX_GRAPHS
from vllm_ascend_spec.ascend.runtime.graph import Graph
from vllm_ascend_spec.ascend.sampler import SamplingMode
from vllm_ascend_spec.logs import logger
from vllm_ascend_spec.speculation.captured import CapturedProposer
from vllm_ascend_spec.speculation.proposer import NO_DRAFT, Step
from vllm_ascend_spec.speculation.protocol import Agreement


class Stage(Enum):
    TARGET = auto()
    INPUTS = auto()
    VERIFICATION = auto()
    DRAFTS = auto()
    PREDICTIONS = auto()
    LOOKUP = auto()


@dataclass(frozen=True, kw_only=True)
class Key(BatchExecutionDescriptor):
    stage: Stage
    shape: Padded
    variant: int  # the width in keys, the way to verify, or the tiles of predictions
    passes: int  # the drafts that a proposer makes


@cache
def _key(stage: Stage, shape: Padded, variant: int, passes: int = 0) -> Key:
    sizes = shape.tokens, shape.requests, shape.drafts + 1
    return Key(CUDAGraphMode.FULL, *sizes, stage=stage, shape=shape, variant=variant, passes=passes)


_INPUTS = _key(Stage.INPUTS, Padded(1, 0), 0)
_NOBODY = np.zeros(0, dtype=int)


class StepGraphs(ModelCudaGraphManager):
    _capture_mem_samples: Any

    def __init__(self, runner: Any) -> None:
        config, self._runner = runner.vllm_config, runner
        self.shapes, self._ceiling = GraphShapes(config), config.num_speculative_tokens
        self._proposer = runner.speculator
        if not isinstance(self._proposer, CapturedProposer) or not self._proposer.takes_graphs:
            self._proposer = None
        super().__init__(config, runner.device, CUDAGraphMode.FULL_DECODE_ONLY, {1: 1})
        self.batch = PaddedBatch(runner, self.shapes.all)
        self.target: Key | None = None  # this step's graph
        self._own = Padded(0, 0)  # this step's requests, and the most drafts of any
        self._largest = self._own  # the same, over all ranks that share experts
        self._agreed_k: int | None = None  # where those ranks draft in lockstep

        # What the graphs leave for each other and for the host.
        requests = self.max_num_reqs
        self._tokens = torch.zeros(requests * (self._ceiling + 1), device=self.device).long()
        self._counts = torch.zeros(5, requests, dtype=torch.int32, device=self.device)
        self._drafts = self._tokens.new_full((requests, self._ceiling), NO_DRAFT)
        self._copies = self._drafts.clone()

    def _init_candidates(self) -> None:
        self._capture_descs = {CUDAGraphMode.FULL: [key for run in self._runs() for key in run]}

    def _runs(self) -> list[list[Key]]:
        """Of one stage and variant each, largest first, so that later graphs reuse memory."""
        shapes = sorted(self.shapes.all, key=lambda shape: -shape.tokens)
        widths = self.shapes.widths[::-1]
        runs = [[_key(Stage.TARGET, shape, width) for shape in shapes] for width in widths]
        runs.append([_INPUTS])
        if self._runner.sampler is not None:
            ways = (SamplingMode.FILTERED, SamplingMode.SAMPLED, SamplingMode.GREEDY)
            runs += [[_key(Stage.VERIFICATION, shape, way) for shape in shapes] for way in ways]
        by_requests = [shape for shape in shapes if not shape.drafts]
        if self._proposer is not None:
            kinds = [(shape, self._ceiling) for shape in by_requests]
            if self.shapes.drafts_in_passes:
                kinds = [(shape, n) for shape in shapes for n in self.shapes.passes_at(shape)[::-1]]
            runs += [[_key(Stage.DRAFTS, s, width, n) for s, n in kinds] for width in widths]
        if (mixer := self._runner.mixer) is not None:
            runs.append([self._following(tiles) for tiles in self.shapes.prediction_tiles[::-1]])
            if mixer.lookup:
                runs += [[_key(Stage.LOOKUP, s, width) for s in by_requests] for width in widths]
        return runs

    def _following(self, tiles: int) -> Key:
        """Mixing drafts is so little work that one size of batch, the largest, serves them all."""
        return _key(Stage.PREDICTIONS, Padded(self.shapes.sizes[0][-1], 0), tiles)

    def capture(self, *args: Any, **kwargs: Any) -> None:
        every_key, samples = self._capture_descs, self._capture_mem_samples
        if self.shapes.is_thinned:
            logger.info_once(
                "To stay within %d graphs, some sizes of batch or draft lengths are padded to the "
                "next. Draft length -> the numbers of requests with a graph: %s.",
                MAX_GRAPHS,
                str(self.shapes.sizes),
            )
        for run in self._runs():
            stage, variant = run[0].stage, run[0].variant
            self._capture_descs = {CUDAGraphMode.FULL: run}
            label = f"Capturing graphs of {stage.name.lower()}"
            if stage is Stage.TARGET:
                with metadata_for_graph(variant):
                    super().capture(*args, **kwargs, progress_bar_desc=label)
            else:
                self.batch.upload(_NOBODY, _NOBODY)
                self.batch.fill()
                CudaGraphManager.capture(self, self._work_of, label)
            if samples is not None:  # vLLM extrapolates from its samples, and adds the rest in full
                self._capture_mem_samples, self._max_full_descs_to_capture = None, 1
        self._capture_descs = every_key
        if self._proposer is not None:
            self._proposer.use_graphs(self)
        if self._runner.mixer is not None:
            self._runner.mixer.use_graphs(self)

    def _work_of(self, key: Any) -> Callable[[CUDAGraphMode], None]:
        if key.stage is Stage.INPUTS:
            return lambda mode: self.batch.fill()
        if key.stage is Stage.DRAFTS:
            return lambda mode: self._draft(key.shape, key.variant, key.passes)
        if key.stage is Stage.PREDICTIONS:
            return lambda mode: self._follow(key.shape, key.variant)
        work = self._verify if key.stage is Stage.VERIFICATION else self._mix
        return lambda mode: work(key.shape, key.variant)

    def _verify(self, shape: Padded, way: Any) -> None:
        runner, batch = self._runner, self.batch.padded(shape, self.shapes.widths[0])
        logits = runner.model_state.compute_sample_logits(self.hidden_states[: shape.tokens])
        draft_logits = runner.speculator.draft_logits if shape.drafts else None
        output = runner.sampler.in_a_graph(logits, batch, draft_logits, way)
        tokens, outcome = output.sampled_token_ids, (output.num_sampled, output.num_rejected)
        drafted = runner.count_drafts(batch, with_origins=True)
        for kept, counts in zip(self._counts, (*outcome, output.num_nans, *drafted), strict=True):
            if counts is not None:
                kept[: shape.requests] = counts
        self._tokens[: tokens.numel()].view_as(tokens).copy_(tokens)
        GPUModelRunner.postprocess_sampled(
            runner, batch.slots, tokens, *outcome, batch.query_start_loc
        )

    @contextmanager
    def _step(self, shape: Padded, width: int, wanted: int, attends: bool = True) -> Iterator[Step]:
        runner, batch = self._runner, self.batch.padded(shape, width)
        states, sampling, cache = (
            runner.req_states,
            runner.sampler.sampling_states,
            runner.kv_cache_config,
        )
        tables, slots = self.batch.blocks_of(batch)
        # Earlier stages of a pipeline send the layers that they have of those that a head reads.
        sent = runner.pp_handler.upstream_aux_keys if runner.pp_handler else ()
        layers = [*(runner.intermediate_tensors[key] for key in sent), *self.aux_hidden_states]
        with metadata_for_graph(width), runner.draft_context():
            sampled, rejected = self._counts[:2, : shape.requests] * (batch.slots >= 0)
            yield Step(
                batch,
                runner.model_state.prepare_attn(
                    batch, CUDAGraphMode.NONE, tables, slots, runner.attn_groups, cache
                )
                if attends
                else None,
                build_slot_mappings_by_layer(slots, cache),
                get_drafter_hidden_states(runner.model, self.hidden_states[: shape.tokens]),
                [aux[: shape.tokens] for aux in layers] or None,
                *(sampled, rejected, states.last_sampled_tokens, states.next_prefill_tokens),
                *(sampling.temperature.gpu, sampling.seeds.gpu),
                num_speculative_tokens=wanted,
            )

    def _draft(self, shape: Padded, width: int, passes: int) -> None:
        with self._step(shape, width, passes) as step:
            drafts = self._proposer.draft_eagerly(step)
            self._drafts[: shape.requests, : drafts.shape[1]] = drafts

    def _follow(self, shape: Padded, tiles: int) -> None:
        self._runner.mixer.predictions.follow(tiles)
        if not self._runner.mixer.lookup:
            self._mix(shape, self.shapes.widths[0])

    def _mix(self, shape: Padded, width: int) -> None:
        with self._step(shape, width, self._ceiling, attends=False) as step:
            own = self._copies[: shape.requests]
            mixer = self._runner.mixer
            own.copy_(mixer.mix(step, own, mixer.sources))

    def choose(self, state: Any) -> None:
        """Picks the graph for a step's requests, if they all decode."""
        self.target, self._state, self._width = None, state, self.shapes.widths[0]
        if state is not None and not state.has_prefill:
            rows = state.num_scheduled_tokens
            computed = self._runner.req_states.num_computed_tokens_np[state.idx_mapping_np]
            # Room for the drafter's passes too, so that one width serves the step.
            self._width = self.shapes.width(int(computed.max()) + 2 * (self._ceiling + 1))
            self._own = Padded(len(rows), int(rows.max()) - 1)
            self._aim_at(self._own)

    def follow(self, agreement: Agreement, drafts_in_lockstep: bool) -> None:
        """Picks the graph that all data-parallel ranks take, in place of this rank's own."""
        self._agreed_k = agreement.k if drafts_in_lockstep else None
        largest = Padded(agreement.max_requests, agreement.max_verified)
        self._aim_at(None if agreement.max_prefilled else largest)

    def _aim_at(self, largest: Padded | None) -> None:
        self.target = None
        if largest and self._graphs_captured and (shape := self.shapes.fit(*largest)):
            self.target, self._largest = _key(Stage.TARGET, shape, self._width), largest

    def run_idle(self) -> None:
        """The step with padding alone, for other ranks that need this one's experts."""
        self.batch.upload(_NOBODY, _NOBODY)
        Graph.kv_lens = np.array([self._ceiling + 2])
        self.graphs[_INPUTS].replay()
        self.graphs[self.target].replay()
        if self._agreed_k is None:
            return
        proposer = self._runner.speculator
        if key := self._proposer and self._drafting_graph(self._agreed_k):
            return self.graphs[key].replay()
        with self._step(Padded(1, 0), self._width, self._agreed_k) as step:
            proposer.propose(**vars(step) | {"dummy_run": True})

    def dispatch(self, *args: Any, **kwargs: Any) -> BatchExecutionDescriptor:
        return self.target or super().dispatch(*args, **kwargs)

    def prepare_inputs(self, is_structured: bool) -> Any:
        batch = self.batch.real(self._state, is_structured)
        self.graphs[_INPUTS].replay()
        return batch

    def run_fullgraph(self, desc: BatchExecutionDescriptor) -> Any:
        output, rows = super().run_fullgraph(desc), slice(self._state.num_tokens)
        if isinstance(output, tuple):
            return output[0][rows], [aux[rows] for aux in output[1]]
        return output[rows]

    def verify(self, requests: int, way: SamplingMode) -> tuple[SamplerOutput, tuple[Any, Any]]:
        """Also records the outcome. Returns it, and each request's drafts made and verified."""
        assert self.target is not None
        shape = self.shapes.fit(*self._own) or self.target.shape
        self.graphs[_key(Stage.VERIFICATION, shape, way)].replay()
        # Copies, because the host may still be reading them during the next step.
        width = self._ceiling + 1 if self._own.drafts else 1
        tokens = self._tokens[: requests * width].clone().view(requests, width)
        sampled, rejected, nans, made, verified = self._counts.clone()[:, :requests].unbind()
        output = SamplerOutput(tokens, None, nans, sampled, rejected)
        return output, (made, verified) if self._own.drafts else (None, None)

    def note_outcome(self, num_sampled: Tensor, num_rejected: Tensor) -> None:
        """Of an eager verification, for the graph of drafts."""
        self._counts[0, : len(num_sampled)] = num_sampled
        self._counts[1, : len(num_rejected)] = num_rejected

    def _drafting_graph(self, wanted: int) -> Key | None:
        batch = self._own if self._agreed_k is None else self._largest
        wanted = min(wanted, self.shapes.method_k)
        if not (shape := self.target and self.shapes.fit_proposer(*batch, wanted)):
            return None
        in_passes = self.shapes.drafts_in_passes
        passes = self.shapes.passes(shape, wanted) if in_passes else self._ceiling
        return _key(Stage.DRAFTS, shape, self._width, passes)

    def _mixer_graphs(self, tiles: int) -> list[Key] | None:
        """In the order of their replays, for a batch whose predictions have so many tiles."""
        shape = self.target and self.shapes.fit(self._own.requests, 0)
        padded = next((size for size in self.shapes.prediction_tiles if size >= tiles), None)
        if not (shape and padded):
            return None
        keys = [self._following(padded)] if tiles else []
        if self._runner.mixer.lookup:
            keys.append(_key(Stage.LOOKUP, shape, self._width))
        return keys

    def replay_mixer(self, method_tokens: Tensor, prediction_tiles: int) -> Tensor | None:
        if not (keys := self._mixer_graphs(prediction_tiles)):
            return None
        drafts = self._copies[: len(method_tokens)].copy_(method_tokens)
        for key in keys:
            self.graphs[key].replay()
        return drafts

    def replay_drafting(self, step: Step) -> Tensor | None:
        if (key := self._drafting_graph(step.num_speculative_tokens)) is None:
            return None
        batch = step.input_batch
        reach = self._ceiling + 1  # a block has that many rows, however few drafts are wanted
        Graph.kv_lens = batch.num_computed_tokens_np + batch.num_scheduled_tokens + reach
        self.graphs[key].replay()
        drafts = self._drafts[: batch.num_reqs]
        if step.num_speculative_tokens < key.passes:
            drafts[:, step.num_speculative_tokens :] = NO_DRAFT
        return drafts
