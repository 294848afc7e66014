"""vLLM's model runner, with our layers, the fused sampler and a changing draft length.

vLLM drives a step. `execute_model` calls `gather_batch_req_state`, `prepare_inputs` and
`prepare_attn`, and runs the target. `sample_tokens` then calls `sample`, `postprocess_sampled` and
the proposer. A decode step replays a graph for each of these parts (graphs/step_graphs.py), and any
other step runs vLLM's code eagerly.
"""

from collections import deque
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from vllm import envs
from vllm.config import VllmConfig
from vllm.lora.request import LoRARequest
from vllm.platforms import current_platform
from vllm.v1.core.sched.output import GrammarOutput, SchedulerOutput
from vllm.v1.worker.gpu.cudagraph_utils import BatchExecutionDescriptor
from vllm.v1.worker.gpu.input_batch import InputBatch
from vllm.v1.worker.gpu.model_runner import BatchReqState, GPUModelRunner
from vllm.v1.worker.gpu.sample.output import SamplerOutput
from vllm.v1.worker.gpu.spec_decode.speculator import DraftModelSpeculator

from vllm_ascend_spec import environment, upstream
from vllm_ascend_spec.ascend import runtime
from vllm_ascend_spec.ascend.attention.paged.zeroing import BlockZeroer
from vllm_ascend_spec.ascend.checkpoint.loading import Stream
from vllm_ascend_spec.ascend.graphs.shapes import captures_whole_steps
from vllm_ascend_spec.ascend.graphs.step_graphs import StepGraphs
from vllm_ascend_spec.ascend.graphs.step_model import trims_missing_rows
from vllm_ascend_spec.ascend.layers.linear import install_linear_methods
from vllm_ascend_spec.ascend.lora.adapters import Adapters
from vllm_ascend_spec.ascend.ops import choice
from vllm_ascend_spec.ascend.runtime.emulator import audit
from vllm_ascend_spec.ascend.sampler import FusedSampler
from vllm_ascend_spec.ascend.transfer import connectors
from vllm_ascend_spec.ascend.transfer.settings import EXAMPLE, connector_of
from vllm_ascend_spec.ascend.trimming import Trimmer
from vllm_ascend_spec.ascend.updates.reloading import Reloader
from vllm_ascend_spec.ascend.updates.sleep import KV_CACHE, WEIGHTS, Sleep
from vllm_ascend_spec.speculation.lookup.mixer import DraftMixer
from vllm_ascend_spec.speculation.methods.drafter import Drafter
from vllm_ascend_spec.speculation.proposer import Proposer
from vllm_ascend_spec.speculation.protocol import StepPlan, Trimmed
from vllm_ascend_spec.upstream import carriers


class AscendRunner(GPUModelRunner):
    """Hands each part of vLLM's step to its graph, where the step has one."""

    model_state: Any
    sampler: Any
    cudagraph_manager: Any
    # It is set while the step is on graphs. vLLM's constructor reads it, through `dp_size`.
    _graphs: StepGraphs | None = None

    def __init__(self, vllm_config: VllmConfig, device: torch.device, sleep: Sleep) -> None:
        super().__init__(vllm_config, device)
        self._sleep = sleep
        self.mixer: DraftMixer | None = None
        self._trimmer: Trimmer | None = None
        self._kept_rows: dict[str, int] = {}  # What the trimmer has left of this step's drafts.
        # A verification graph leaves these counts here until vLLM has taken them.
        self._drafted_and_verified: tuple[Tensor | None, Tensor | None] | None = None
        is_cpu_back_end = runtime.current().name == "host"
        # The CPU back end can check each step for work that an NPU handles badly.
        self.audits = is_cpu_back_end and environment.contracts() and choice.verifies_with_ours()
        # vLLM's example connector waits for the device, and indexes the caches on the AICPU.
        self.audits &= connector_of(vllm_config) != EXAMPLE
        self.step_counts: deque[audit.StepCounts] = deque(maxlen=256)

    def load_model(self, *args: Any, **kwargs: Any) -> None:
        super().load_model(*args, **kwargs)
        if self.speculator is not None and not isinstance(self.speculator, DraftModelSpeculator):
            self.speculator.load_model(self.model)  # vLLM loads only its own drafters.
        for model in (self.model, self.get_draft_model()):
            if model is not None:
                install_linear_methods(model)
        self.reloader = Reloader(self, self._sleep)
        if self.sampler is not None and choice.verifies_with_ours():
            self._install_sampler_and_mixer()
        if self.speculator is not None and trims_missing_rows(self.vllm_config):
            self._trimmer = Trimmer(self.req_states, self.mixer, self.speculative_config.method)

    def load_lora_model(
        self, model: nn.Module, vllm_config: VllmConfig, device: torch.device
    ) -> nn.Module:
        self.lora_manager = Adapters(vllm_config, device, embedding_modules={})
        return self.lora_manager.create_lora_manager(model, vllm_config)

    def _set_active_loras(
        self,
        prompt_lora_mapping: tuple[int, ...],
        token_lora_mapping: tuple[int, ...],
        lora_requests: set[LoRARequest],
        *args: Any,
    ) -> None:
        if not self._graphs:  # On graphs, `prepare_inputs` has done it.
            adapters = self.lora_manager
            adapters.set_active_adapters(lora_requests, mapping=None)
            adapters.products.assign_rows(adapters.places_of(np.array(token_lora_mapping)))

    def _assign_adapters(self, state: BatchReqState) -> None:
        """Tells the device each request's adapter, from which the inputs graph maps the rows."""
        adapters, slots = self.lora_manager, state.idx_mapping_np
        adapters.set_active_adapters(self.lora_state.get_activate_loras(state.req_ids), None)
        adapters.products.assign_requests(
            slots, adapters.places_of(self.lora_state.lora_ids[slots])
        )

    def _install_sampler_and_mixer(self) -> None:
        """Replaces vLLM's sampler and rejection sampler with ours, and adds the draft mixer."""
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
            # The count of dropped tokens travels in vLLM's count of NaNs, so with this variable
            # set, vLLM would raise an error for it.
            num_dropped = None if envs.VLLM_RAISE_ON_LOGIT_NANS else speculator.num_dropped
        self.sampler = FusedSampler(self.vllm_config, self.sampler, origins, num_dropped)
        self.rejection_sampler = self.sampler
        self.masked_token_ids = None  # Our sampler masks them, and does so in graphs too.
        if isinstance(speculator, Drafter):
            speculator.draft_greedily_for(self.sampler.seeded)

    def add_requests(self, scheduler_output: SchedulerOutput) -> None:
        super().add_requests(scheduler_output)
        if self._trimmer:
            for data in scheduler_output.scheduled_new_reqs:
                self._trimmer.add_request(data)
        for request_id, place in StepPlan.of(scheduler_output).states_to_restore.items():
            self.model_state.restore(self.req_states.req_id_to_index[request_id], place)

    def initialize_kv_cache(self, *args: Any, **kwargs: Any) -> None:
        is_final = not kwargs.get("is_profiling")  # A cache for profiling has no connector.
        if is_final:
            connectors.before_registration(self.vllm_config)
        super().initialize_kv_cache(*args, **kwargs)
        if is_final:
            connectors.after_registration(self.vllm_config, self.kv_caches_by_layer)
        if captures_whole_steps(self.vllm_config):
            self.cudagraph_manager = StepGraphs(self)
            upstream.upload_to_one_buffer(self.req_states.prefill_len)

    def gather_batch_req_state(
        self, scheduler_output: SchedulerOutput, dummy_run: bool
    ) -> tuple[Any, int | None]:
        """Also decides whether the step runs on graphs. The state is None in a dummy run."""
        state, uniform_token_count = super().gather_batch_req_state(scheduler_output, dummy_run)
        if isinstance(graphs := self.cudagraph_manager, StepGraphs):
            graphs.choose(state)
            self._graphs = graphs.target and graphs
        return state, uniform_token_count

    def prepare_inputs(
        self, scheduler_output: SchedulerOutput, state: BatchReqState, *args: Any
    ) -> InputBatch:
        if not self._graphs:
            return self.prepare_inputs_eagerly(scheduler_output, state, *args)
        if self.lora_config:
            self._assign_adapters(state)
        batch = self._graphs.prepare_inputs(scheduler_output.has_structured_output_requests)
        if self.use_pp:  # A pipeline stage keeps the mapping until the last stage has sampled.
            batch.idx_mapping = batch.idx_mapping.clone()
        return batch

    def prepare_inputs_eagerly(
        self,
        output: SchedulerOutput,
        state: BatchReqState,
        batch_desc: BatchExecutionDescriptor,
        num_active_loras: int,
    ) -> InputBatch:
        # A torch fallback works on all of a buffer, so it is shown only the part that this step
        # uses.
        buffers = self.input_buffers
        tokens = max(state.num_tokens, batch_desc.num_tokens)
        used = {"input_ids": buffers.input_ids[:tokens], "positions": buffers.positions[:tokens]}
        with upstream.temporarily(buffers, **used):
            return super().prepare_inputs(output, state, batch_desc, num_active_loras)

    def prepare_attn(self, input_batch: InputBatch) -> tuple[tuple[Tensor, ...], Tensor]:
        if self._graphs:
            return self._graphs.batch.blocks_of(input_batch)
        return super().prepare_attn(input_batch)

    def sample(
        self, hidden_states: Tensor, input_batch: InputBatch, grammar_output: GrammarOutput | None
    ) -> tuple[SamplerOutput, Tensor, Tensor]:
        """Verifies on a graph, unless a request's settings need eager code."""
        if not self._graphs:
            return super().sample(hidden_states, input_batch, grammar_output)
        # verl wraps `compute_logits` after start-up, and the graphs hold the original.
        is_as_captured = "compute_logits" not in vars(self.model)
        if replayed := is_as_captured and self._graphs.verify(input_batch, grammar_output):
            output, self._drafted_and_verified = replayed
        else:
            output, *outcome = super().sample(hidden_states, input_batch, grammar_output)
            self._graphs.store_eager_counts(*outcome)
        return output, output.num_sampled, output.num_rejected

    def _get_num_drafted_and_verified(
        self, input_batch: InputBatch
    ) -> tuple[Tensor | None, Tensor | None]:
        with_origins = self.mixer is not None and self.mixer.tells_origins
        return self._drafted_and_verified or self.count_drafts(input_batch, with_origins)

    def count_drafts(
        self, batch: InputBatch, with_origins: bool
    ) -> tuple[Tensor | None, Tensor | None]:
        """Returns how many draft tokens each request was given, and how many were verified.

        Both are [requests], or None without draft tokens. With `with_origins`, the first also
        carries each request's origin to the scheduler.
        """
        made, verified = super()._get_num_drafted_and_verified(batch)
        if with_origins and self.mixer is not None and made is not None:
            made = carriers.add_origins(made, self.mixer.origins_of(batch.idx_mapping))
        return made, verified

    def postprocess_sampled(self, *args: Any, **kwargs: Any) -> None:
        # A verification graph has already updated the requests' state.
        if not self._drafted_and_verified:
            super().postprocess_sampled(*args, **kwargs)
        self._drafted_and_verified = None

    def reload_weights(
        self,
        weights_iterator: Stream | None = None,
        weights_path: str | None = None,
        is_checkpoint_format: bool = True,
    ) -> None:
        if not is_checkpoint_format:
            raise ValueError(
                "vllm-ascend-spec packs weights in layouts of its own. Send them as a checkpoint "
                "has them, with is_checkpoint_format=True."
            )
        if weights_iterator is None:
            self.reloader.reload_from_files(weights_path)
        else:
            self.reloader.reload_from_stream(weights_iterator)

    def _check_weights(self) -> None:
        """Runs before the target does. It ends an update of the weights that is still open."""
        self._sleep.check_awake(WEIGHTS, KV_CACHE)
        self.reloader.prepare_for_use()

    def _init_kv_zero_meta(self) -> None:
        layers = self.compilation_config.static_forward_context
        caches = {
            name: cache
            for name, cache in self.kv_caches_by_layer.items()
            if getattr(layers[name], "needs_zeroing", True)
        }
        self.kv_block_zeroer = BlockZeroer(self.kv_cache_config, caches)

    @torch.inference_mode()
    def _dummy_sampler_run(self, hidden_states: Tensor) -> None:
        super()._dummy_sampler_run(hidden_states)
        if isinstance(self.sampler, FusedSampler):
            draft_logits = self.speculator and self.speculator.draft_logits
            rows = self.sampler.most_rows(self.max_num_tokens)
            logits = self.model.compute_logits(hidden_states[:1].repeat(rows, 1))
            self.sampler.dummy_run(logits, draft_logits)

    def capture_model(self, *, profile_only: bool = False) -> int:
        taken = super().capture_model(profile_only=profile_only)
        torch.accelerator.synchronize()  # A first replay that fails shows only now.
        return taken

    def forget_graphs(self) -> None:
        """Drops the graphs of a failed capture, and prepares for another under a new budget."""
        current_platform.reset_global_graph_pool()
        self.cudagraph_manager = StepGraphs(self)
        if self.speculator is not None:
            self.speculator.init_cudagraph_manager(self.compilation_config.cudagraph_mode)

    def _audited(self) -> AbstractContextManager[None]:
        return audit.observe(self.step_counts[-1]) if self.audits else nullcontext()

    def execute_model(self, scheduler_output: SchedulerOutput, *args: Any, **kwargs: Any) -> Any:
        if scheduler_output.num_scheduled_tokens:
            self._check_weights()
        if kwargs.get("dummy_run"):
            return super().execute_model(scheduler_output, *args, **kwargs)
        plan = StepPlan.of(scheduler_output)
        if self.speculator is not None:
            self.speculator.begin_step(plan)
        if self.mixer is not None:
            self.mixer.begin_step(plan)
        if self._trimmer:
            scheduler_output, self._kept_rows = self._trimmer.trim(scheduler_output)
        if self.audits:
            self.step_counts.append(audit.StepCounts())
        with self._audited():
            output = super().execute_model(scheduler_output, *args, **kwargs)
            for request_id, place in plan.states_to_keep.items():
                self.model_state.keep(self.req_states.req_id_to_index[request_id], place)
        return output

    def sample_tokens(self, grammar_output: GrammarOutput | None) -> Any:
        with self._audited():
            if self.mixer is not None:
                self.mixer.grammar.receive(grammar_output)
            result = super().sample_tokens(grammar_output)
        if self.vllm_config.kv_transfer_config and self.speculator and result is not None:
            upstream.report_after_drafting(self, result)
        if self._trimmer and (plain := getattr(result, "model_runner_output", None)):
            is_drafter = isinstance(self.speculator, Drafter)
            made = self.speculator.draft_steps_made if is_drafter else 0
            trimmed = Trimmed(self._kept_rows, made)
            result.model_runner_output = carriers.with_remarks(plain, trimmed=trimmed)
        return result
