"""IBM's MLP speculator: one small stage a draft, from the target's last hidden state."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from vllm.config import CUDAGraphMode
from vllm.model_executor.model_loader import get_model
from vllm.model_executor.model_loader.utils import get_draft_load_config
from vllm.v1.worker.gpu.cudagraph_utils import CudaGraphManager
from vllm.v1.worker.gpu.spec_decode.speculator import DraftModelSpeculator

from vllm_ascend_spec import detection
from vllm_ascend_spec.speculation.catalog import Method
from vllm_ascend_spec.speculation.methods.drafter import Drafter
from vllm_ascend_spec.speculation.proposer import Step


class MlpProposer(Drafter, DraftModelSpeculator):
    name = Method.MLP_SPECULATOR

    def __init__(self, vllm_config: Any, device: torch.device, req_states: Any) -> None:
        super().__init__(vllm_config, device, req_states)
        config = self.draft_model_config.hf_config
        # Each stage's input, and the last one's output. Graphs need them at fixed addresses.
        self._states = [
            torch.zeros(self.max_num_reqs, size, dtype=self.dtype, device=device)
            for size in (config.emb_dim, *[config.state_size] * self.most_drafts)
        ]
        self._stages = torch.arange(self.most_drafts, device=device)
        self._graphs: list[CudaGraphManager] = []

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

    def rests(self, step: Step) -> bool:
        return step.num_speculative_tokens == 0

    def draft(self, step: Step) -> Tensor:
        batch, requests = step.input_batch, step.input_batch.num_reqs
        self._copy_request_inputs(
            requests, batch.idx_mapping, step.temperature, step.seeds, step.dummy_run
        )
        # The row whose logits gave the last sampled token.
        rows = batch.query_start_loc[1 : requests + 1] - 1 - step.num_rejected
        self._states[0][:requests] = step.last_hidden_states[rows]
        self.input_buffers.input_ids[:requests] = step.last_sampled[batch.idx_mapping, 0]
        self.input_buffers.positions[:requests] = batch.positions[rows]
        for stage in range(step.num_speculative_tokens):
            if self._graphs and not step.is_profile:
                graph = self._graphs[stage].dispatch(requests, requests, 1, num_active_loras=0)
                if graph.cg_mode == CUDAGraphMode.FULL:
                    self._graphs[stage].run_fullgraph(graph)
                    continue
            self._run_stage(stage, requests)
        return self.draft_tokens[:requests]

    def _run_stage(self, stage: int, requests: int, graph_mode: Any = None) -> None:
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

    def init_graphs(self, mode: Any) -> None:
        # vllm-ascend's graphs need its own managers.
        if (
            mode.decode_mode() == CUDAGraphMode.FULL
            and detection.landlord() != detection.VLLM_ASCEND
        ):
            shape = (CUDAGraphMode.FULL_DECODE_ONLY, {1: self.max_num_reqs})
            self._graphs = [
                CudaGraphManager(self.vllm_config, self.device, *shape) for _ in self._states[1:]
            ]

    def capture(self) -> None:
        self.idx_mapping.fill_(-1)
        with self.parallelism.scope():
            for stage, graphs in enumerate(self._graphs):
                graphs.capture(
                    lambda graph, stage=stage: partial(self._run_stage, stage, graph.num_tokens)
                )
