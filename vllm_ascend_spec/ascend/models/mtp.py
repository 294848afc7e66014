"""The MTP drafters of MiMo and GLM-4-MoE.

Each keeps its own embedding and LM head if the checkpoint has them, and else shares the target's.
"""

from collections.abc import Iterable, Iterator
from typing import Any

from torch import Tensor
from vllm.config import VllmConfig
from vllm.model_executor.layers.linear import ReplicatedLinear
from vllm.model_executor.models.glm4_moe_mtp import Glm4MoeMTP
from vllm.model_executor.models.mimo_mtp import MiMoMTP

from vllm_ascend_spec.ascend.models.mtp_base import MtpBase
from vllm_ascend_spec.ascend.quantization import rotation
from vllm_ascend_spec.speculation.methods.mtp.layers import MTP_LAYERS

Weights = Iterable[tuple[str, Tensor]]
_TARGETS_EMBEDDING = "model.embed_tokens.weight"
_ALSO_READ = (_TARGETS_EMBEDDING, rotation.MTP_MATRIX)


class InTarget(MtpBase):
    """A mixin for an MTP layer whose weights are saved among the target's."""

    # vLLM replaces each with the target's if its flag is false, or if the two are equal.
    has_own_embed_tokens = True
    has_own_lm_head = False

    def __init__(self, *, vllm_config: VllmConfig, prefix: str = "") -> None:
        super().__init__(vllm_config=vllm_config, prefix=prefix)
        target = vllm_config.model_config
        self._record = MTP_LAYERS[target.architectures[0]]
        self._prefix = self._record.prefix_in(target.hf_text_config)
        # vLLM builds the input projection as an nn.Linear, which would bypass our matmul operator.
        hidden = target.get_hidden_size()
        projection = ReplicatedLinear(2 * hidden, hidden, bias=False, return_bias=False)
        setattr(self.layer, self._record.mixer, projection)

    @property
    def layer(self) -> Any:
        """vLLM's module for the one MTP layer."""
        raise NotImplementedError

    def is_unused_checkpoint_weight(self, name: str) -> bool:
        """Tells vLLM which weights to skip. It opens no file that holds only such weights.

        The target's embedding is read, since the last pipeline stage may have none to share.
        """
        return not name.startswith(self._prefix) and name not in _ALSO_READ

    def load_weights(self, weights: Weights) -> set[str]:
        self.has_own_embed_tokens = False
        return super().load_weights(self._select_weights(weights))  # type: ignore[misc]

    def _select_weights(self, weights: Weights) -> Iterator[tuple[str, Tensor]]:
        """Yields the weights to load, and notes whether they include an embedding or an LM head.

        vLLM would let the order of the files choose between the layer's embedding and the
        target's, and would always use the target's LM head.
        """
        for name, weight in weights:
            is_superseded = name == _TARGETS_EMBEDDING and self.has_own_embed_tokens
            if is_superseded or self.is_unused_checkpoint_weight(name):
                continue
            if name == rotation.MTP_MATRIX:
                self._rotate_states_by(weight)
                continue
            part = name.removeprefix(self._prefix)
            self.has_own_embed_tokens |= part in (self._record.embedding, _TARGETS_EMBEDDING)
            if part == self._record.head:
                self.has_own_lm_head = True
                self.lm_head = self.layer.get_submodule(part.removesuffix(".weight"))
            yield name, weight

    def _rotate_states_by(self, matrix: Tensor) -> None:
        """Multiplies the hidden states by the matrix in every draft step, as vllm-ascend does."""
        norm = self.layer.get_submodule(self._record.norms[1])  # the hidden state's norm
        self.rot = rotation.linear_from_matrix(matrix, norm.weight)
        norm.register_forward_pre_hook(lambda norm, states: self.rot(*states))


class MiMoMtp(InTarget, MiMoMTP):
    @property
    def layer(self) -> Any:
        return next(iter(self.model.mtp_layers.values()))


class Glm4MoeMtp(InTarget, Glm4MoeMTP):
    @property
    def layer(self) -> Any:
        return next(iter(self.model.layers.values()))
