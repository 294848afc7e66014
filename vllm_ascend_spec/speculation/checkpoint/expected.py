"""Describes the tensors that a model reads, with builders for the parts that many models share."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from vllm_ascend_spec.speculation.checkpoint.files import Shape

if TYPE_CHECKING:
    from vllm.config import ModelConfig

Shapes = dict[str, Shape]


@dataclass
class Expected:
    """The tensors that a model reads, by their names in this checkpoint, before quantization."""

    required: Shapes
    optional: Shapes = field(default_factory=dict)
    spare: tuple[str, ...] = ()  # prefixes of tensors that are for another model or method
    # Maps the name of a tensor that may be saved under several to the one that is listed here.
    same_as: Callable[[str], str] = str


def under(prefix: str, shapes: Shapes) -> Shapes:
    return {prefix + name: shape for name, shape in shapes.items()}


def linear(name: str, outputs: int, inputs: int, has_bias: bool = False) -> Shapes:
    bias: Shapes = {f"{name}.bias": (outputs,)} if has_bias else {}
    return {f"{name}.weight": (outputs, inputs)} | bias


def norms(size: int, *names: str) -> Shapes:
    return {f"{name}.weight": (size,) for name in names}


def attention(model: "ModelConfig", inputs: int, biased: str, gated: bool = False) -> Shapes:
    """Returns the tensors of the four projections of an attention layer.

    `biased` holds the letter of each projection that has a bias, out of "qkvo". With `gated`, the
    query projection also produces a gate for the output.
    """
    config = model.hf_text_config
    head_size = model.get_head_size()
    q_size = config.num_attention_heads * head_size
    kv_size = model.get_total_num_kv_heads() * head_size
    sizes = {
        "q": (q_size * (1 + gated), inputs),
        "k": (kv_size, inputs),
        "v": (kv_size, inputs),
        "o": (config.hidden_size, q_size),
    }
    shapes: Shapes = {}
    for letter, size in sizes.items():
        shapes |= linear(f"self_attn.{letter}_proj", *size, has_bias=letter in biased)
    return shapes


def mlp(
    hidden: int,
    inner: int,
    has_bias: bool = False,
    names: tuple[str, str, str] = ("gate_proj", "up_proj", "down_proj"),
) -> Shapes:
    gate, up, down = names
    gate_and_up = linear(gate, inner, hidden, has_bias) | linear(up, inner, hidden, has_bias)
    return gate_and_up | linear(down, hidden, inner, has_bias)
