"""The config.json of IBM's MLP speculator checkpoints."""

from typing import Any

from transformers import AutoConfig, PreTrainedConfig
from vllm import ModelRegistry

ARCHITECTURE = "MLPSpeculatorPreTrainedModel"


class MlpSpeculatorConfig(PreTrainedConfig):
    model_type = "mlp_speculator"
    attribute_map = {"hidden_size": "emb_dim"}

    def __init__(
        self,
        vocab_size: int = 32000,
        emb_dim: int = 4096,  # the target's hidden size
        inner_dim: int = 0,  # 0 means emb_dim
        n_predict: int = 3,  # the number of stages, each of which drafts one token
        tie_weights: bool = False,  # whether the stages share their weights
        scale_input: bool = False,  # whether the target's hidden state is normalized first
        **others: Any,
    ) -> None:
        self.vocab_size = vocab_size
        self.emb_dim = emb_dim
        self.inner_dim = inner_dim
        self.n_predict = n_predict
        self.tie_weights = tie_weights
        self.scale_input = scale_input
        super().__init__(**others | {"architectures": [ARCHITECTURE]})

    @property
    def state_size(self) -> int:
        return self.inner_dim or self.emb_dim


def register_mlp_speculator() -> None:
    """vLLM lacks the architecture, so it is registered on every platform."""
    AutoConfig.register(MlpSpeculatorConfig.model_type, MlpSpeculatorConfig, exist_ok=True)
    ModelRegistry.register_model(ARCHITECTURE, f"{__package__}.model:MlpSpeculator")
