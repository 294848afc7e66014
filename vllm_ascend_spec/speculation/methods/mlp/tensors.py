"""The tensors that an MLP speculator reads."""

from typing import TYPE_CHECKING

from vllm_ascend_spec.speculation.checkpoint.expected import Expected, Shapes, linear
from vllm_ascend_spec.speculation.checkpoint.files import Weights

if TYPE_CHECKING:
    from vllm.config import ModelConfig


def mlp_tensors(model: "ModelConfig", weights: Weights) -> Expected:
    config = model.hf_config
    size = config.state_size
    root = "speculator." if weights.has_module("speculator") else ""
    # The first projection reads the target's hidden state, so it is never tied.
    first_projection = f"{root}proj.0.weight"

    def same_as(name: str) -> str:
        """Maps a tied weight, which may be saved under any stage, to the first that shares it."""
        kind, _, rest = name.removeprefix(root).partition(".")
        stage, _, rest = rest.partition(".")
        if not (config.tie_weights and stage.isdecimal()) or name == first_projection:
            return name
        first_tied_stage = 1 if kind == "proj" else 0
        return f"{root}{kind}.{first_tied_stage}.{rest}"

    required: Shapes = {}
    for stage in range(config.n_predict):
        for table in ("emb", "head"):
            required |= linear(f"{root}{table}.{stage}", config.vocab_size, size)
        required |= linear(f"{root}proj.{stage}", size, size if stage else config.emb_dim)
        required |= {f"{root}ln.{stage}.{part}": (size,) for part in ("weight", "bias")}
    return Expected({same_as(name): shape for name, shape in required.items()}, same_as=same_as)
