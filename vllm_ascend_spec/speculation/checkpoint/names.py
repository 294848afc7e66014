"""What every check of a checkpoint knows about the names of tensors."""

from collections.abc import Iterable

# The suffixes of tensors that any checkpoint may have, and that a model can do without.
NEVER_NEEDED = (
    "rotary_emb.inv_freq",
    "rotary_emb.cos_cached",
    "rotary_emb.sin_cached",
    # Only a quantized KV cache would use these.
    "self_attn.q_scale",
    "self_attn.k_scale",
    "self_attn.v_scale",
)
_NAMES_SHOWN = 4


def some_of(names: Iterable[str]) -> str:
    """Lists the first few names for a message, and counts the rest."""
    names = sorted(names)
    rest = len(names) - _NAMES_SHOWN
    return ", ".join(names[:_NAMES_SHOWN]) + (f" and {rest:,} more" if rest > 0 else "")
