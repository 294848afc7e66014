"""Hands each part of vLLM's step to its graph, where the step has one."""

from typing import Any

from torch import Tensor
from vllm.v1.worker.gpu.model_runner import GPUModelRunner

from vllm_ascend_spec import upstream
from vllm_ascend_spec.ascend.graphs.shapes import captures_whole_steps
from vllm_ascend_spec.ascend.graphs.step_graphs import StepGraphs
from vllm_ascend_spec.ascend.sampler import SamplingMode
from vllm_ascend_spec.speculation.lookup.mixer import DraftMixer


class GraphRunner(GPUModelRunner):
    sampler: Any
    cudagraph_manager: Any
    mixer: DraftMixer | None = None
    _graphs: StepGraphs | None = None  # while the step is on them
    _drafted_and_verified: tuple[Any, Any] | None = None  # while its verification was, too

    def initialize_kv_cache(self, *args: Any, **kwargs: Any) -> None:
        super().initialize_kv_cache(*args, **kwargs)
        if captures_whole_steps(self.vllm_config):
            self.cudagraph_manager = StepGraphs(self)
            upstream.keep_in_place(self.req_states.prefill_len)

    def gather_batch_req_state(self, scheduler_output: Any, dummy_run: bool) -> Any:
        state, uniform = super().gather_batch_req_state(scheduler_output, dummy_run)
        if isinstance(graphs := self.cudagraph_manager, StepGraphs):
            graphs.choose(state)
            self._graphs = graphs.target and graphs
        return state, uniform

    def prepare_inputs(self, scheduler_output: Any, *args: Any) -> Any:
        if not self._graphs:
            return self.prepare_inputs_eagerly(scheduler_output, *args)
        batch = self._graphs.prepare_inputs(scheduler_output.has_structured_output_requests)
        if self.use_pp:  # a stage keeps it until the last one has sampled
            batch.idx_mapping = batch.idx_mapping.clone()
        return batch

    def prepare_inputs_eagerly(self, output: Any, state: Any, graph: Any, loras: int) -> Any:
        # Stand-ins work on all of a buffer, so they see only the part that this step uses.
        buffers, tokens = self.input_buffers, max(state.num_tokens, graph.num_tokens)
        whole = buffers.input_ids, buffers.positions
        buffers.input_ids, buffers.positions = (buffer[:tokens] for buffer in whole)
        try:
            return super().prepare_inputs(output, state, graph, loras)
        finally:
            buffers.input_ids, buffers.positions = whole

    def prepare_attn(self, input_batch: Any) -> Any:
        if self._graphs:
            return self._graphs.batch.blocks_of(input_batch)
        return super().prepare_attn(input_batch)

    def sample(self, hidden_states: Tensor, input_batch: Any, grammar_output: Any) -> Any:
        if not self._graphs:
            return super().sample(hidden_states, input_batch, grammar_output)
        way = self.sampler.way_of(input_batch.idx_mapping_np)
        if way is SamplingMode.EAGER or grammar_output is not None:
            output, *outcome = super().sample(hidden_states, input_batch, grammar_output)
            self._graphs.note_outcome(*outcome)
        else:
            output, self._drafted_and_verified = self._graphs.verify(input_batch.num_reqs, way)
        return output, output.num_sampled, output.num_rejected

    def _get_num_drafted_and_verified(self, input_batch: Any) -> tuple[Any, Any]:
        copies = self.mixer is not None and not self.mixer.is_idle
        return self._drafted_and_verified or self.count_drafts(input_batch, copies)

    def count_drafts(self, batch: Any, with_origins: bool) -> tuple[Any, Any]:
        """Each request's that were made, and those that were verified."""
        made, verified = super()._get_num_drafted_and_verified(batch)
        if with_origins and self.mixer is not None and made is not None:
            made = made + self.mixer.origins[batch.idx_mapping]
        return made, verified

    def postprocess_sampled(self, *args: Any, **kwargs: Any) -> None:
        if not self._drafted_and_verified:
            super().postprocess_sampled(*args, **kwargs)
        self._drafted_and_verified = None
