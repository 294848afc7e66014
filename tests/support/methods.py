"""Each method's settings for SmolLM2-135M."""

from tests.support.checkpoints import smol
from tests.support.train_heads import trained
from vllm_ascend_spec.catalog.methods import METHODS, Method

K = 4
ALL = [method.value for method in Method]
IN_CI = [name for name in ALL if name != "mtp"]  # which has cheaper tests of its own
HEADS = [method.value for method in Method if method.record.heads]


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
