"""What `check` measures beside its findings. docs/first-run.md describes each field."""

from dataclasses import dataclass, field
from typing import Any

from vllm_ascend_spec import detection, environment


@dataclass
class Measurements:
    """Its fields are those of `check --json`. One stays empty if its check did not pass."""

    stack: dict[str, str | None] = field(default_factory=dict)
    forms: list[dict[str, Any]] = field(default_factory=list)
    costs: dict[str, float] = field(default_factory=dict)
    steps: dict[str, Any] = field(default_factory=dict)


def is_on_ascend() -> bool:
    return detection.npu_is_present() and environment.read("ASCEND_SPEC_DEVICE") != "host"


def timed_model() -> tuple[str, dict[str, int]]:
    """Returns the name and the config of the model at whose sizes `check` times things."""
    if is_on_ascend():
        sizes = {"vocab_size": 151_936, "hidden_size": 4096, "intermediate_size": 12_288}
        heads = {"num_attention_heads": 32, "num_key_value_heads": 8, "head_dim": 128}
        return "Qwen3-8B", sizes | heads | {"num_hidden_layers": 36}
    sizes = {"vocab_size": 512, "hidden_size": 256, "intermediate_size": 512}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 128}
    return "a tiny model", sizes | heads | {"num_hidden_layers": 2}
