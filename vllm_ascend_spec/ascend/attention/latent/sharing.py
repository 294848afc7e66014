"""Finds the layers of sparse attention that have no indexer, and reuse the last one's choice."""

from copy import copy
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from transformers import PretrainedConfig


def is_sparse(config: "PretrainedConfig") -> bool:
    return hasattr(config, "index_topk")


def sharing_layers(config: "PretrainedConfig") -> set[int]:
    """A config names them in `indexer_types`, by a frequency or a pattern, or in both ways.

    transformers fills `indexer_types` in before `--hf-overrides` can set a frequency. So a way that
    names no layer gives way to the other.
    """
    from vllm.model_executor.models.utils import compute_skip_topk_layers

    unlisted = copy(config)
    unlisted.indexer_types = None
    listed, by_rule = compute_skip_topk_layers(config), compute_skip_topk_layers(unlisted)
    if listed and by_rule and listed != by_rule:
        raise ValueError(
            f"indexer_types disagrees with index_topk_freq or index_topk_pattern about whether "
            f"layer {min(listed ^ by_rule)} has an indexer. Make them agree, or drop the override."
        )
    if 0 in listed | by_rule:
        raise ValueError(
            "The first layer has no earlier indexer to share. Correct indexer_types, "
            "index_topk_pattern or index_skip_topk_offset."
        )
    return listed | by_rule
