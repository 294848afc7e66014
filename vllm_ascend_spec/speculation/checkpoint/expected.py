"""The tensors that a model reads, and those of the parts that many models have."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from vllm_ascend_spec.speculation.checkpoint.files import Shape

Shapes = dict[str, Shape]


@dataclass
class Expected:
    """By the names that they have in this checkpoint, and as floats."""

    required: Shapes
    optional: Shapes = field(default_factory=dict)
    spare: tuple[str, ...] = ()  # how the names start that are for another model or method
    same_as: Callable[[str], str] = str  # where one tensor may stand under several names


def under(prefix: str, shapes: Shapes) -> Shapes:
    return {prefix + name: shape for name, shape in shapes.items()}


def linear(name: str, outputs: int, inputs: int, has_bias: bool = False) -> Shapes:
    bias: Shapes = {f"{name}.bias": (outputs,)} if has_bias else {}
    return {f"{name}.weight": (outputs, inputs)} | bias


def norms(size: int, *names: str) -> Shapes:
    return {f"{name}.weight": (size,) for name in names}


def attention(model: Any, inputs: int, biased: str, gated: bool = False) -> Shapes:
    """`biased` has the letters of the projections with a bias. With `gated`, the queries'
    projection also gives a gate for the output."""
    config, head = model.hf_text_config, model.get_head_size()
    queries, keys = config.num_attention_heads * head, model.get_total_num_kv_heads() * head
    sizes = {
        "q": (queries * (1 + gated), inputs),
        "k": (keys, inputs),
        "v": (keys, inputs),
        "o": (config.hidden_size, queries),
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
    inward = linear(gate, inner, hidden, has_bias) | linear(up, inner, hidden, has_bias)
    return inward | linear(down, hidden, inner, has_bias)
