"""The MLP speculator of Wertheimer et al. 2024 (arXiv:2404.19124), in IBM's checkpoint layout."""

import math
from collections.abc import Callable, Iterable

import torch
from torch import Tensor, nn
from vllm.config import VllmConfig
from vllm.model_executor.layers.layernorm import RMSNorm
from vllm.model_executor.layers.linear import ReplicatedLinear
from vllm.model_executor.layers.logits_processor import LogitsProcessor
from vllm.model_executor.layers.vocab_parallel_embedding import (
    ParallelLMHead,
    VocabParallelEmbedding,
)
from vllm.model_executor.model_loader.weight_utils import default_weight_loader

from vllm_ascend_spec.speculation.config import spec_config


class _ShiftedNorm(nn.Module):
    """An RMSNorm followed by a bias."""

    def __init__(self, size: int) -> None:
        super().__init__()
        self.scaled = RMSNorm(size)
        self.bias = nn.Parameter(torch.zeros(size), requires_grad=False)

    def forward(self, x: Tensor) -> Tensor:
        return self.scaled(x) + self.bias


class MlpSpeculator(nn.Module):
    """Drafts one token in each stage, from the previous token and the previous hidden state."""

    def __init__(self, *, vllm_config: VllmConfig, prefix: str = "") -> None:
        super().__init__()
        self._source = vllm_config.speculative_config.model
        config = vllm_config.speculative_config.draft_model_config.hf_config
        stages = spec_config(vllm_config).method_k
        size = config.state_size
        vocab = config.vocab_size

        def per_stage(make: Callable[[], nn.Module], count: int = stages) -> list[nn.Module]:
            if config.tie_weights and count:
                return [make()] * count
            return [make() for _ in range(count)]

        def projection(inputs: int = size) -> nn.Module:
            return ReplicatedLinear(inputs, size, bias=False, return_bias=False)

        self.emb = nn.ModuleList(per_stage(lambda: VocabParallelEmbedding(vocab, size)))
        # The first projection reads the target's state, so it is never tied.
        self.proj = nn.ModuleList([projection(config.emb_dim), *per_stage(projection, stages - 1)])
        self.ln = nn.ModuleList(per_stage(lambda: _ShiftedNorm(size)))
        self.head = nn.ModuleList(per_stage(lambda: ParallelLMHead(vocab, size)))
        self.input_norm = RMSNorm(config.emb_dim, has_weight=False) if config.scale_input else None
        self.logits_processor = LogitsProcessor(vocab)
        # These weights make the target's state account for half of the last stage's variance.
        state_share = 0.5 ** (1 / config.n_predict)
        self._token_weight = math.sqrt((1 - state_share) / state_share * size / 2)

    def embed_input_ids(self, input_ids: Tensor, stage: int = 0) -> Tensor:
        return self.emb[stage](input_ids)

    def forward(
        self,
        input_ids: Tensor,  # [requests]
        positions: None = None,  # vLLM recognizes a text model by this parameter.
        *,
        hidden_states: Tensor,  # [requests, emb_dim] in stage 0, then [requests, state_size]
        stage: int,
    ) -> Tensor:
        if stage == 0 and self.input_norm is not None:
            hidden_states = self.input_norm(hidden_states) * math.sqrt(0.5)
        token = self.embed_input_ids(input_ids, stage)
        mixed = self.proj[stage](hidden_states).add(token, alpha=self._token_weight)
        normed = self.ln[stage](mixed)
        # This is the exact GELU, written out because Ascend's operator approximates it.
        return normed * ((normed * math.sqrt(0.5)).erf() * 0.5 + 0.5)

    def compute_logits(self, hidden_states: Tensor, stage: int = 0) -> Tensor:
        return self.logits_processor(self.head[stage], hidden_states)

    def load_weights(self, weights: Iterable[tuple[str, Tensor]]) -> set[str]:
        # A checkpoint may keep a tied weight under any one of its names.
        by_name = {
            name.replace(".scaled.", "."): parameter
            for name, parameter in self.named_parameters(remove_duplicate=False)
        }
        loaded = set()
        for name, weight in weights:
            if (parameter := by_name.get(name.removeprefix("speculator."))) is not None:
                getattr(parameter, "weight_loader", default_weight_loader)(parameter, weight)
                loaded.add(id(parameter))
        if missing := [name for name, parameter in by_name.items() if id(parameter) not in loaded]:
            raise ValueError(
                f"The MLP speculator {self._source} lacks the weights {', '.join(missing)}. "
                "Check that its config.json has the right n_predict and tie_weights."
            )
        return {name for name, _ in self.named_parameters()}
