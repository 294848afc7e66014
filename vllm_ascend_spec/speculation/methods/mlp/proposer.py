"""IBM's MLP speculator, which drafts from the target's last hidden state, one token per stage."""

import torch
from torch import Tensor, nn
from vllm.config import CUDAGraphMode, VllmConfig
from vllm.model_executor.model_loader import get_model
from vllm.model_executor.model_loader.utils import get_draft_load_config
from vllm.v1.worker.gpu.spec_decode.speculator import DraftModelSpeculator
from vllm.v1.worker.gpu.states import RequestState

from vllm_ascend_spec.speculation.catalog import Method
from vllm_ascend_spec.speculation.methods.drafter import Drafter
from vllm_ascend_spec.speculation.proposer import Step


class MlpProposer(Drafter, DraftModelSpeculator):
    name = Method.MLP_SPECULATOR

    def __init__(
        self, vllm_config: VllmConfig, device: torch.device, req_states: RequestState
    ) -> None:
        super().__init__(vllm_config, device, req_states)
        config = self.draft_model_config.hf_config
        # These hold each stage's input and the last stage's output, as [max_num_reqs, size].
        # Graphs need them at fixed addresses.
        self._states = [
            torch.zeros(self.max_num_reqs, size, dtype=self.dtype, device=device)
            for size in (config.emb_dim, *[config.state_size] * self.max_k)
        ]
        self._stages = torch.arange(self.max_k, device=device)

    def load_draft_model(
        self, target_model: nn.Module, target_attn_layer_names: set[str]
    ) -> nn.Module:
        return get_model(
            vllm_config=self.vllm_config,
            model_config=self.draft_model_config,
            load_config=get_draft_load_config(self.vllm_config),
        )

    def own_logits(self, hidden_states: Tensor, spec_step_idx: int) -> Tensor:
        return self.model.compute_logits(hidden_states, spec_step_idx)

    def skips(self, step: Step) -> bool:
        return step.num_speculative_tokens == 0

    def draft(self, step: Step) -> Tensor:
        batch = step.input_batch
        requests = batch.num_reqs
        self._copy_request_inputs(
            requests, batch.idx_mapping, step.temperature, step.seeds, step.dummy_run
        )
        # [requests]: the row whose logits gave each request's last sampled token.
        rows = batch.query_start_loc[1 : requests + 1] - 1 - step.num_rejected
        self._states[0][:requests] = step.last_hidden_states[rows]
        self.input_buffers.input_ids[:requests] = step.last_sampled[batch.idx_mapping, 0]
        self.input_buffers.positions[:requests] = batch.positions[rows]
        with self.draft_steps_may_end():
            for stage in range(step.num_speculative_tokens):
                if stage:
                    self.end_if_unlikely(stage)
                self._run_stage(stage, requests)
        return self.draft_tokens[:requests]

    def _run_stage(self, stage: int, requests: int) -> None:
        """Drafts one token for each request, and leaves it as the next stage's input."""
        tokens = self.input_buffers.input_ids[:requests]
        state = self.model(
            input_ids=tokens, hidden_states=self._states[stage][:requests], stage=stage
        )
        self._states[stage + 1][:requests] = state
        drafts = self.sample_draft(
            state,
            self.input_buffers.positions[:requests] + (stage + 1),
            self.idx_mapping[:requests],
            self.temperature,
            self.seeds,
            self._stages[stage],
            self.draft_logits,
            spec_step_idx=stage,
        )
        tokens.copy_(drafts)
        self.draft_tokens[:requests, stage] = drafts

    def init_graphs(self, mode: CUDAGraphMode) -> None:
        """The MLP has no graphs of its own. On our own device, the runner captures it."""

    def capture(self) -> None:
        pass
