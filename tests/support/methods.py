"""Each method's settings for SmolLM2-135M."""

from tests.support.checkpoints import smol

K = 4
ALL = ["ngram", "suffix", "draft_model", "eagle", "eagle3", "mlp_speculator"]
HEADS = ALL[3:]


def spec(method, **own):
    from tests.support.train_heads import trained

    settings = {"method": method, "num_speculative_tokens": K, "adaptive_length": False}
    if method == "ngram":
        settings |= {"prompt_lookup_min": 2, "prompt_lookup_max": 4}
    elif method != "suffix":
        settings["model"] = smol("135M") if method == "draft_model" else trained(method)
    return settings | own
