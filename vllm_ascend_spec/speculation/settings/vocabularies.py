"""Checks that a drafter means by each token what its target does."""

from typing import Any

from tokenizers import Tokenizer
from vllm.transformers_utils.repo_utils import get_hf_file_bytes

REMEDY = 'Use a drafter made for the target, or method "ngram".'
_MAX_PADDING = 1024  # rows; Qwen2.5's sizes differ by 128


def _tokens(model: str, revision: str | None) -> dict[int, str | None]:
    """None for the added tokens, which a base model and its chat model name differently."""
    if (data := get_hf_file_bytes("tokenizer.json", model, revision)) is None:
        return {}
    try:
        tokenizer = Tokenizer.from_buffer(data)
    except ValueError as error:
        raise ValueError(
            f"The tokenizer.json of {model} is broken ({error}). Download it again."
        ) from None
    ordinary = {number: token for token, number in tokenizer.get_vocab().items()}
    return ordinary | dict.fromkeys(tokenizer.get_added_tokens_decoder())


def check(drafter: Any, target: Any) -> None:
    size, target_size = drafter.get_vocab_size(), target.get_vocab_size()
    differs, example = abs(size - target_size) > _MAX_PADDING, ""
    theirs = _tokens(drafter.model, drafter.revision)
    if theirs or size < target_size:
        known = _tokens(target.tokenizer, target.tokenizer_revision)
        ours = {number: token for number, token in known.items() if token is not None}
        differs |= size < target_size and size <= max(ours, default=0)
        moved = (n for n, token in ours.items() if theirs.get(n, "") not in (token, None))
        if theirs and (first := min(moved, default=None)) is not None:
            differs = True
            example = f": token {first} is {theirs.get(first)!r} in it, and not {ours[first]!r}"
    if differs:
        raise ValueError(
            f"The drafter's vocabulary ({size:,} tokens, {drafter.model}) is not the target's "
            f"({target_size:,}, {target.model}){example}. {REMEDY}"
        )
