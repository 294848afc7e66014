"""The interface that every method implements."""

import inspect
from abc import abstractmethod
from dataclasses import dataclass
from enum import Enum
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from vllm.config import CUDAGraphMode, VllmConfig
from vllm.v1.worker.gpu.dp_utils import DPSyncState
from vllm.v1.worker.gpu.input_batch import InputBatch
from vllm.v1.worker.gpu.spec_decode.speculator import BaseSpeculator
from vllm.v1.worker.gpu.states import RequestState

from vllm_ascend_spec.speculation.backend import current_backend
from vllm_ascend_spec.speculation.config import spec_config
from vllm_ascend_spec.speculation.protocol import StepPlan
from vllm_ascend_spec.speculation.tensors import count_to, leading_count

NO_DRAFT = -1  # This marks a missing draft token, as it does in vLLM.


@dataclass(frozen=True)
class Step:
    """A step that the target has just verified.

    The fields are the arguments of vLLM's `propose`, in order. A slot is a request's index in
    vLLM's `RequestState`, so [slots] is `max_num_reqs`, and [requests] is the size of this batch.
    """

    input_batch: InputBatch  # Its `idx_mapping` gives each request's slot.
    attn_metadata: dict[str, Any] | None
    slot_mappings: dict[str, Tensor] | None
    last_hidden_states: Tensor  # [tokens, hidden]
    aux_hidden_states: list[Tensor] | None  # [tokens, hidden] for each auxiliary layer
    num_sampled: Tensor  # [requests]; 0 in the middle of a prefill
    num_rejected: Tensor  # [requests]
    last_sampled: Tensor  # [slots, 1]
    next_prefill_tokens: Tensor  # [1, slots]
    temperature: Tensor  # [slots]
    seeds: Tensor  # [slots]
    dp_sync_state: DPSyncState | None = None
    dummy_run: bool = False
    skip_attn_for_dummy_run: bool = False
    mm_inputs: tuple[list[Tensor], Tensor] | None = None
    is_profile: bool = False
    num_speculative_tokens: int = 0  # Each request wants so many draft tokens. It may be 0.


class Proposer(BaseSpeculator):
    """Implements vLLM's `propose` through two hooks: `dummy_run` and `generate_token_ids`.

    A subclass that also extends one of vLLM's speculators must list this class first.
    """

    name: ClassVar[Enum]  # Users give this as "method" in --speculative-config.
    # Whether draft tokens outside the vocabulary are dropped, which costs a few launches.
    checks_draft_tokens: ClassVar[bool] = True

    def __init__(
        self, vllm_config: VllmConfig, device: torch.device, req_states: RequestState
    ) -> None:
        # The next base may be any of vLLM's speculators, and each takes only some of these.
        offered = {"vllm_config": vllm_config, "device": device, "req_states": req_states}
        taken = inspect.signature(super().__init__).parameters
        super().__init__(**{name: value for name, value in offered.items() if name in taken})
        self.device = device
        self.req_states = req_states
        self.spec_config = spec_config(vllm_config)
        self.capabilities = current_backend().capabilities(vllm_config)
        self.max_k = self.spec_config.max_k
        # [slots]: how many of each request's last draft tokens were outside the vocabulary.
        self.num_dropped: Tensor | None = None
        if self.checks_draft_tokens:
            self.num_dropped = torch.zeros(
                req_states.max_num_reqs, dtype=torch.int64, device=device
            )
        # A runner that cannot take NO_DRAFT is given token 0 as filler instead.
        self.fills_missing_tokens = not self.capabilities.accepts_missing_tokens
        # [requests]: the number of real draft tokens beside such filler.
        self.num_found: Tensor | None = None

    def begin_step(self, plan: StepPlan) -> None:
        """Runs before each real step on our own device."""

    @property
    def meets_other_ranks(self) -> bool:
        """Whether data-parallel ranks that share experts may have to draft in lockstep."""
        return True

    def load_model(self, target_model: nn.Module) -> None:
        """Loads the draft weights, if the method has any."""
        if hasattr(super(), "load_model"):
            super().load_model(target_model)

    @abstractmethod
    def dummy_run(self, step: Step) -> None:
        """Runs the worst-case shapes with no requests, and leaves no state behind.

        It serves memory profiling, warm-up and idle data-parallel ranks.
        """

    @abstractmethod
    def generate_token_ids(self, step: Step) -> Tensor:
        """Returns [requests, n] draft tokens, with NO_DRAFT from where a request has no more.

        Columns past `step.num_speculative_tokens` are ignored. It must not wait for the device.
        """

    @torch.inference_mode()
    def propose(
        self, *args: Any, num_speculative_tokens: int | None = None, **kwargs: Any
    ) -> Tensor:
        k = self.max_k if num_speculative_tokens is None else num_speculative_tokens
        kwargs["num_speculative_tokens"] = k
        return self._padded_drafts(Step(*args, **kwargs))

    def _padded_drafts(self, step: Step) -> Tensor:
        """Returns [requests, max_k] draft tokens, in the form that the runner accepts."""
        shape = (step.input_batch.num_reqs, self.max_k)
        drafts = torch.full(shape, NO_DRAFT, dtype=torch.int64, device=self.device)
        if step.input_batch.num_reqs == 0:  # Ascend refuses an empty grid.
            return drafts
        if step.dummy_run:
            self.dummy_run(step)
            return drafts
        found = self.generate_token_ids(step)[:, : step.num_speculative_tokens]
        if found.shape[1]:
            drafts[:, : found.shape[1]] = found.where(step.num_sampled[:, None] > 0, NO_DRAFT)
        if self.num_dropped is not None:
            offered = leading_count(drafts != NO_DRAFT)
            usable = leading_count((drafts >= 0) & (drafts < self.req_states.vocab_size))
            self.num_dropped.index_copy_(0, step.input_batch.idx_mapping.long(), offered - usable)
            drafts = drafts.where(count_to(shape[1], drafts) < usable[:, None], NO_DRAFT)
        if self.fills_missing_tokens:
            self.num_found = (drafts != NO_DRAFT).sum(dim=1)
            drafts.clamp_(min=0)
        return drafts

    def upstream_propose(self, step: Step) -> Tensor:
        """Returns the draft tokens of the vLLM speculator that this class extends."""
        return super().propose(**vars(step))

    def no_drafts(self, step: Step) -> Tensor:
        """Returns a tensor of shape [requests, 0], for a step that drafts nothing."""
        return step.last_sampled.new_empty((step.input_batch.num_reqs, 0))

    def init_cudagraph_manager(self, cudagraph_mode: CUDAGraphMode) -> None:
        """Only a method with graphs of its own needs to override this and `capture`."""
        super().init_cudagraph_manager(cudagraph_mode)

    def capture(self) -> None:
        super().capture()
