"""vLLM's MTP layers, which here borrow what the target has loaded and keep what is their own."""

from collections.abc import Iterable, Iterator
from copy import copy
from typing import Any

from torch import Tensor
from vllm.model_executor.layers.linear import ReplicatedLinear
from vllm.model_executor.models.glm4_moe_mtp import Glm4MoeMTP
from vllm.model_executor.models.mimo_mtp import MiMoMTP
from vllm.model_executor.models.utils import get_draft_quant_config

from vllm_ascend_spec.ascend.quantization import rotation
from vllm_ascend_spec.speculation.methods.mtp.layers import MTP_LAYERS

Weights = Iterable[tuple[str, Tensor]]
_TARGETS_EMBEDDING = "model.embed_tokens.weight"
_ALSO_READ = (_TARGETS_EMBEDDING, rotation.MTP_MATRIX)


class _InTarget:
    # vLLM swaps each for the target's if the two are equal, or if the flag is false.
    has_own_embed_tokens = True
    has_own_lm_head = False

    def __init__(self, *, vllm_config: Any, prefix: str = "") -> None:
        # vLLM would take the target's quantization, though the layer be in another checkpoint.
        vllm_config = copy(vllm_config)
        vllm_config.quant_config = get_draft_quant_config(vllm_config)
        super().__init__(vllm_config=vllm_config, prefix=prefix)  # type: ignore[call-arg]
        target = vllm_config.model_config
        self._record = MTP_LAYERS[target.architectures[0]]
        self._prefix = self._record.prefix_in(target.hf_text_config)
        # vLLM's is torch's own Linear, which would bypass our operator.
        sizes = (2 * target.get_hidden_size(), target.get_hidden_size())
        mixer = ReplicatedLinear(*sizes, bias=False, return_bias=False)
        setattr(self.layer, self._record.mixer, mixer)

    @property
    def layer(self) -> Any:
        raise NotImplementedError

    def is_unused_checkpoint_weight(self, name: str) -> bool:
        """vLLM opens no file that has only such weights. A last pipeline stage may have no
        embedding to lend, so that one is read."""
        return not name.startswith(self._prefix) and name not in _ALSO_READ

    def load_weights(self, weights: Weights) -> set[str]:
        self.has_own_embed_tokens = False
        return super().load_weights(self._own(weights))  # type: ignore[misc]

    def _own(self, weights: Weights) -> Iterator[tuple[str, Tensor]]:
        """vLLM would let the order of the files choose between two embeddings, and would always
        take the target's output layer."""
        for name, weight in weights:
            outranked = name == _TARGETS_EMBEDDING and self.has_own_embed_tokens
            if outranked or self.is_unused_checkpoint_weight(name):
                continue
            if name == rotation.MTP_MATRIX:
                self._turn_states_by(weight)
                continue
            part = name.removeprefix(self._prefix)
            self.has_own_embed_tokens |= part in (self._record.embedding, _TARGETS_EMBEDDING)
            if part == self._record.head:
                self.has_own_lm_head = True
                self.lm_head = self.layer.get_submodule(part.removesuffix(".weight"))
            yield name, weight

    def _turn_states_by(self, matrix: Tensor) -> None:
        """In every pass, as vllm-ascend does."""
        norm = self.layer.get_submodule(self._record.norms[1])
        self.rot = rotation.product_with(matrix, norm.weight)
        norm.register_forward_pre_hook(lambda norm, states: self.rot(*states))


class MiMoMtp(_InTarget, MiMoMTP):
    @property
    def layer(self) -> Any:
        return next(iter(self.model.mtp_layers.values()))


class Glm4MoeMtp(_InTarget, Glm4MoeMTP):
    @property
    def layer(self) -> Any:
        return next(iter(self.model.layers.values()))
