"""Each method's settings for SmolLM2-135M."""

import pytest

from tests.support import train_blocks, train_heads
from tests.support.checkpoints import smol
from vllm_ascend_spec.speculation.catalog import METHODS, Method

K = 4
ALL = [method.value for method in Method]
# The others have cheaper tests of their own.
IN_CI = [name for name in ALL if name not in ("mtp", *train_blocks.METHODS)]
# Engines on SmolLM2 are expensive, so there one lookup, one draft model and one head stand for all.
ON_SMOLLM2_IN_CI = ["ngram", "draft_model", "eagle3"]
# Rehearsing its 30 layers takes twice as long, so most methods are rehearsed only on tiny models.
REHEARSED_ON_SMOLLM2 = ["suffix", "eagle3"]
# With the CPU's short cuts, suffix decoding drafts fewer tokens than its reference does.
ON_SMOLLM2_WITH_SHORT_CUTS = [name for name in ALL if name != "suffix"]
HEADS = [method.value for method in Method if method.record.heads]


def slow_but_for(names):
    """Every method, as a parameter."""
    return [pytest.param(name, marks=[] if name in names else pytest.mark.slow) for name in ALL]


def trained(method):
    return (train_blocks if method in train_blocks.METHODS else train_heads).trained(method)


def target(method):
    """With MTP it has another label and one more layer, and computes the same."""
    return trained(method) if METHODS[method].record.in_target else smol("135M")


def spec(method, **own):
    settings = {"method": method, "num_speculative_tokens": K, "adaptive_length": False}
    if method == "ngram":
        settings |= {"prompt_lookup_min": 2, "prompt_lookup_max": 4}
    elif METHODS[method].record.has_own_checkpoint:
        settings["model"] = trained(method) if method in HEADS else smol("135M")
    return settings | own
