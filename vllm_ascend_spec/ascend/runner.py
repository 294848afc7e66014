"""vLLM's model runner, with the device's layers, the fused sampler and a changing draft length."""

from collections import deque
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor
from vllm import envs
from vllm.v1.worker.gpu.spec_decode.speculator import DraftModelSpeculator

from vllm_ascend_spec import environment
from vllm_ascend_spec.ascend import runtime
from vllm_ascend_spec.ascend.attention.paged.zeroing import BlockZeroer
from vllm_ascend_spec.ascend.attention.recurrent.prefixes import StateCopies
from vllm_ascend_spec.ascend.graph_runner import GraphRunner
from vllm_ascend_spec.ascend.layers.linear import route_matrix_products
from vllm_ascend_spec.ascend.ops import choice
from vllm_ascend_spec.ascend.runtime.emulator import audit
from vllm_ascend_spec.ascend.sampler import FusedSampler
from vllm_ascend_spec.speculation.lookup.mixer import DraftMixer
from vllm_ascend_spec.speculation.methods.drafter import Drafter
from vllm_ascend_spec.speculation.scheduler.drafter_cache import DrafterPlan

_NO_COPIES = StateCopies()


class AscendRunner(GraphRunner):
    model_state: Any

    def __init__(self, vllm_config: Any, where: torch.device) -> None:
        super().__init__(vllm_config, where)
        on_host = runtime.current().name == "host"
        self.audits = on_host and environment.contracts() and choice.verifies_with_ours()
        self.step_counts: deque[audit.StepCounts] = deque(maxlen=256)

    def load_model(self, *args: Any, **kwargs: Any) -> None:
        super().load_model(*args, **kwargs)
        if self.speculator is not None and not isinstance(self.speculator, DraftModelSpeculator):
            self.speculator.load_model(self.model)  # vLLM calls this for its own drafters only
        for model in (self.model, self.get_draft_model()):
            if model is not None:
                route_matrix_products(model)
        if self.sampler is not None and choice.verifies_with_ours():
            self.sampler = FusedSampler(self.vllm_config, self.sampler)
            self.rejection_sampler = self.sampler
            self.masked_token_ids = None  # ours masks them, and does so in graphs too
            if not envs.VLLM_RAISE_ON_LOGIT_NANS:  # which would take their count for NaNs
                self.sampler.dropped_drafts = getattr(self.speculator, "num_dropped", None)
            if isinstance(self.speculator, Drafter):
                self.speculator.seeded = self.sampler.seeded
            if self.speculator is not None:
                self._add_copier()

    def _add_copier(self) -> None:
        has_model = isinstance(self.speculator, DraftModelSpeculator)
        self.mixer = self.speculator._copier = DraftMixer(
            self.vllm_config, self.req_states, has_model
        )
        if self.speculator.draft_logits is not None:
            self.sampler.origins = self.mixer.origins
            self.mixer.are_drawn = self.sampler.judges_by_chance

    def add_requests(self, scheduler_output: Any) -> None:
        super().add_requests(scheduler_output)
        for name, place in getattr(scheduler_output, "state_copies", _NO_COPIES).restored.items():
            self.model_state.restore(self.req_states.req_id_to_index[name], place)
        if self.mixer is not None:
            for data in scheduler_output.scheduled_new_reqs:
                self.mixer.add_request(self.req_states.req_id_to_index[data.req_id], data)

    def finish_requests(self, scheduler_output: Any) -> None:
        if self.mixer is not None and scheduler_output.finished_req_ids:
            self.mixer.on_requests_finished(scheduler_output.finished_req_ids)
        super().finish_requests(scheduler_output)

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
        if isinstance(self.speculator, Drafter):
            self.speculator.plan = getattr(scheduler_output, "drafter_plan", DrafterPlan())
        if self.mixer is not None:
            self.mixer.passes = getattr(scheduler_output, "passes", None)
        if self.audits:
            self.step_counts.append(audit.StepCounts())
        with self._audited():
            output = super().execute_model(scheduler_output, *args, **kwargs)
            for name, place in getattr(scheduler_output, "state_copies", _NO_COPIES).kept.items():
                self.model_state.keep(self.req_states.req_id_to_index[name], place)
        return output

    def sample_tokens(self, grammar_output: Any) -> Any:
        with self._audited():
            return super().sample_tokens(grammar_output)
