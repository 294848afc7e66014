"""Each method's settings for SmolLM2-135M."""

from tests.support.checkpoints import smol
from vllm_ascend_spec.catalog.methods import METHODS, Method

K = 4
ALL = [method.value for method in Method]
HEADS = [method.value for method in Method if method.record.heads]


def spec(method, **own):
    from tests.support.train_heads import trained

    settings = {"method": method, "num_speculative_tokens": K, "adaptive_length": False}
    if method == "ngram":
        settings |= {"prompt_lookup_min": 2, "prompt_lookup_max": 4}
    elif METHODS[method].record.has_weights:
        settings["model"] = trained(method) if method in HEADS else smol("135M")
    return settings | own
