"""The one table of methods. Imports nothing heavy, since every process reads it."""

from enum import StrEnum
from typing import Any

MOST_DRAFTS = 15  # Ascend's decode attention is known to work up to 16 query tokens
ADAPTIVE_LENGTH = "adaptive_length"
LOSSLESS_RULES = ("standard", "block")


class Method(StrEnum):
    NGRAM = "ngram"
    SUFFIX = "suffix"
    DRAFT_MODEL = "draft_model"
    EAGLE = "eagle"
    EAGLE3 = "eagle3"
    MLP_SPECULATOR = "mlp_speculator"


_CONFIGS = "vllm_ascend_spec.proposers.configs."

# What users type -> its vLLM `SpeculatorConfig`, which names the proposer.
METHODS: dict[str, str] = {
    Method.NGRAM.value: _CONFIGS + "NgramConfig",
    "ngram_gpu": _CONFIGS + "NgramConfig",
    Method.SUFFIX.value: _CONFIGS + "SuffixConfig",
    Method.DRAFT_MODEL.value: _CONFIGS + "DraftModelConfig",
    Method.EAGLE.value: _CONFIGS + "EagleConfig",
    Method.EAGLE3.value: _CONFIGS + "Eagle3Config",
    Method.MLP_SPECULATOR.value: _CONFIGS + "MlpConfig",
}
WEIGHT_FREE = (Method.NGRAM, "ngram_gpu", Method.SUFFIX)
# A guest leaves vLLM's names alone, so there our drafters go by these.
_ALIAS = "ascend_spec_"
OUR_DRAFTERS: dict[str, str] = {
    method: _ALIAS + method for method in (Method.DRAFT_MODEL, Method.EAGLE, Method.EAGLE3)
}


def method_of(speculative_config: Any) -> str:
    return (speculative_config.custom_method or speculative_config.method).removeprefix(_ALIAS)


def draft_lengths(ceiling: int) -> list[int]:
    """The lengths that a whole batch may take. Each gets its own graphs."""
    return [length for length in (0, 1, 2, 3, 4, 5, 7, 11) if length < ceiling] + [ceiling]
