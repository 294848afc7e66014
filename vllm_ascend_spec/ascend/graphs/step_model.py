"""Tells the tuner how our own runner runs a step. It reads the same `GraphShapes` as the runner."""

from vllm.config import VllmConfig
from vllm.config.compilation import decode_cudagraph_capture_shapes

from vllm_ascend_spec.ascend import runtime
from vllm_ascend_spec.ascend.graphs.shapes import GraphShapes, captures_whole_steps
from vllm_ascend_spec.ascend.hidden_states import settings as hidden_states
from vllm_ascend_spec.speculation.config import spec_config
from vllm_ascend_spec.speculation.scheduler.step_shapes import (
    EvenGraphShapes,
    RunnerTraits,
    StepShapes,
    drafter_shares_experts,
)
from vllm_ascend_spec.speculation.tuner.steps import Drafting, Forward


class WholeStepShapes(StepShapes):
    """Describes our graphs, which take a decode batch with any mix of draft lengths."""

    def __init__(self, config: VllmConfig, traits: RunnerTraits) -> None:
        super().__init__(config, traits, keeps_even=False)
        self._graphs = GraphShapes(config)
        self._has_later_step_graphs = traits.keeps_kv_cache and not self._drafts_eagerly

    def favours_even(self, requests: int, k: int) -> bool:
        return super().favours_even(requests, k) or self._graphs.fit(requests, k) is not None

    def _target_graph(self, requests: int, longest: int, total: int) -> Forward | None:
        graph = self._graphs.fit(requests, longest)
        return graph and Forward(graph.requests, graph.tokens, eager=False)

    def _drafter_graph(
        self, requests: int, longest: int, total: int, next_k: int
    ) -> Drafting | None:
        if (graph := self._graphs.fit_proposer(requests, longest, next_k)) is None:
            return None
        if not self._graphs.has_draft_steps:
            return Drafting(graph.requests, graph.drafts)
        return Drafting(graph.requests, self._graphs.draft_steps(graph, next_k))

    def _eager_steps(self, requests: int, draft_steps: int) -> int:
        # Each draft step after the first has a graph of its own. See later_draft_steps.py.
        return 1 if self._has_later_step_graphs and self._graphs.fit(requests, 0) else draft_steps


def trims_missing_rows(config: VllmConfig) -> bool:
    """Tells whether the workers use ascend/trimming.py. In a pipeline, only the last stage would
    know enough, and vLLM's own scheduler would not hear of the trimmed rows."""
    if hidden_states.is_on(config):
        return False
    is_pipelined = config.parallel_config.pipeline_parallel_size > 1
    return runtime.current().optimizes_for_cpu and not is_pipelined


def step_model(config: VllmConfig) -> StepShapes:
    """Returns the tuner's model of a step, for our graphs or for vLLM's."""
    record = spec_config(config).record
    can_skip_forward = (
        record is not None
        and record.can_skip_forward
        and not drafter_shares_experts(config)
        # A sliding window frees the blocks that a KV catch-up would need.
        and not config.speculative_config.draft_model_config.get_sliding_window()
    )
    traits = RunnerTraits(
        keeps_kv_cache=record is not None and record.needs_forward_for_kv_cache,
        can_skip_forward=can_skip_forward,
        rows_are_expensive=runtime.current().optimizes_for_cpu,
        trims_missing_rows=trims_missing_rows(config),
    )
    if captures_whole_steps(config):
        return WholeStepShapes(config, traits)
    return EvenGraphShapes(config, traits, decode_cudagraph_capture_shapes, stays_on_graphs=False)
