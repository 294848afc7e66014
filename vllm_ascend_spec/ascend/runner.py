"""vLLM's model runner, with the device's layers, the fused sampler and a changing draft length."""

from collections import deque
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor
from vllm import envs
from vllm.config import VllmConfig
from vllm.v1.worker.gpu.model_runner import GPUModelRunner
from vllm.v1.worker.gpu.spec_decode.speculator import DraftModelSpeculator

from vllm_ascend_spec import environment, upstream
from vllm_ascend_spec.ascend import runtime
from vllm_ascend_spec.ascend.attention.paged.zeroing import BlockZeroer
from vllm_ascend_spec.ascend.graphs.shapes import captures_whole_steps
from vllm_ascend_spec.ascend.graphs.step_graphs import StepGraphs
from vllm_ascend_spec.ascend.layers.linear import install_linear_methods
from vllm_ascend_spec.ascend.ops import choice
from vllm_ascend_spec.ascend.runtime.emulator import audit
from vllm_ascend_spec.ascend.sampler import FusedSampler, SamplingMode
from vllm_ascend_spec.speculation.lookup.mixer import DraftMixer
from vllm_ascend_spec.speculation.methods.drafter import Drafter
from vllm_ascend_spec.speculation.proposer import Proposer
from vllm_ascend_spec.speculation.protocol import StepPlan
from vllm_ascend_spec.upstream import carriers


class AscendRunner(GPUModelRunner):
    """Hands each part of vLLM's step to its graph, where the step has one."""

    model_state: Any
    sampler: Any
    cudagraph_manager: Any

    def __init__(self, vllm_config: VllmConfig, where: torch.device) -> None:
        super().__init__(vllm_config, where)
        self.mixer: DraftMixer | None = None
        self._graphs: StepGraphs | None = None  # It is set while the step is on them.
        # It is set from a verification on a graph until vLLM has taken the counts.
        self._drafted_and_verified: tuple[Any, Any] | None = None
        on_host = runtime.current().name == "host"
        self.audits = on_host and environment.contracts() and choice.verifies_with_ours()
        self.step_counts: deque[audit.StepCounts] = deque(maxlen=256)

    def load_model(self, *args: Any, **kwargs: Any) -> None:
        super().load_model(*args, **kwargs)
        if self.speculator is not None and not isinstance(self.speculator, DraftModelSpeculator):
            self.speculator.load_model(self.model)  # vLLM calls this for its own drafters only
        for model in (self.model, self.get_draft_model()):
            if model is not None:
                install_linear_methods(model)
        if self.sampler is not None and choice.verifies_with_ours():
            self._install_sampler_and_mixer()

    def _install_sampler_and_mixer(self) -> None:
        speculator: Proposer | None = self.speculator
        origins = num_dropped = None
        if speculator is not None:
            may_sample = speculator.draft_logits is not None
            self.mixer = DraftMixer(
                self.vllm_config,
                speculator,
                self.req_states,
                drawn_at_random=(lambda: self.sampler.drawn_at_random()) if may_sample else None,
            )
            origins = self.mixer.origins if may_sample else None
            # With that variable, vLLM would take the carried count for one of NaNs.
            num_dropped = None if envs.VLLM_RAISE_ON_LOGIT_NANS else speculator.num_dropped
        self.sampler = FusedSampler(self.vllm_config, self.sampler, origins, num_dropped)
        self.rejection_sampler = self.sampler
        self.masked_token_ids = None  # Our sampler masks them, and does so in graphs too.
        if isinstance(speculator, Drafter):
            speculator.draft_greedily_for(self.sampler.seeded)

    def add_requests(self, scheduler_output: Any) -> None:
        super().add_requests(scheduler_output)
        for name, place in StepPlan.of(scheduler_output).states_to_restore.items():
            self.model_state.restore(self.req_states.req_id_to_index[name], place)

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
        used = {"input_ids": buffers.input_ids[:tokens], "positions": buffers.positions[:tokens]}
        with upstream.temporarily(buffers, **used):
            return super().prepare_inputs(output, state, graph, loras)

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
            made = carriers.add_origins(made, self.mixer.origins[batch.idx_mapping])
        return made, verified

    def postprocess_sampled(self, *args: Any, **kwargs: Any) -> None:
        if not self._drafted_and_verified:
            super().postprocess_sampled(*args, **kwargs)
        self._drafted_and_verified = None

    def reload_weights(self, *args: Any, **kwargs: Any) -> None:
        raise NotImplementedError("vllm-ascend-spec cannot reload weights. Restart the engine.")

    def _init_kv_zero_meta(self) -> None:
        self.kv_block_zeroer = BlockZeroer(self.kv_cache_config, self.kv_caches_by_layer)

    @torch.inference_mode()
    def _dummy_sampler_run(self, hidden_states: Tensor) -> None:
        super()._dummy_sampler_run(hidden_states)
        if isinstance(self.sampler, FusedSampler):
            draft_logits = self.speculator and self.speculator.draft_logits
            rows = self.sampler.most_rows(self.max_num_tokens)
            logits = self.model.compute_logits(hidden_states[:1].repeat(rows, 1))
            self.sampler.dummy_run(logits, draft_logits)

    def capture_model(self, *, profile_only: bool = False) -> int:
        try:
            return super().capture_model(profile_only=profile_only)
        except RuntimeError as error:
            error.add_note(
                "Each graph takes memory and, on an NPU, a stream. If either ran out, capture "
                "fewer, as with -cc.decode_cudagraph_capture_request_sizes='[1,8]', or pass "
                "--enforce-eager."
            )
            raise

    def take_draft_token_ids(self) -> Any:
        drafts = super().take_draft_token_ids()
        ahead = self.scheduler_config.async_scheduling or self.speculator is None
        if drafts is not None and runtime.current().optimizes_for_cpu and not ahead:
            # Reading the drafts is free, and verifying a missing one is not.
            counts = (self.req_states.draft_tokens >= 0).cumprod(dim=1).sum(dim=1).tolist()
            for request_id, tokens in zip(drafts.req_ids, drafts.draft_token_ids, strict=True):
                del tokens[counts[self.req_states.req_id_to_index[request_id]] :]
        return drafts

    def _audited(self) -> AbstractContextManager[None]:
        return audit.observe(self.step_counts[-1]) if self.audits else nullcontext()

    def execute_model(self, scheduler_output: Any, *args: Any, **kwargs: Any) -> Any:
        if kwargs.get("dummy_run"):
            return super().execute_model(scheduler_output, *args, **kwargs)
        plan = StepPlan.of(scheduler_output)
        if self.speculator is not None:
            self.speculator.begin_step(plan)
        if self.mixer is not None:
            self.mixer.begin_step(plan)
        if self.audits:
            self.step_counts.append(audit.StepCounts())
        with self._audited():
            output = super().execute_model(scheduler_output, *args, **kwargs)
            for name, place in plan.states_to_keep.items():
                self.model_state.keep(self.req_states.req_id_to_index[name], place)
        return output

    def sample_tokens(self, grammar_output: Any) -> Any:
        with self._audited():
            return super().sample_tokens(grammar_output)
