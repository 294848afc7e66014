"""Checks that each token id means the same to a drafter as to its target."""

from typing import TYPE_CHECKING

from tokenizers import Tokenizer
from vllm.transformers_utils.repo_utils import get_hf_file_bytes

if TYPE_CHECKING:
    from vllm.config import ModelConfig

REMEDY = 'Use a drafter made for the target, or method "ngram".'
# Models with one tokenizer may pad their embeddings differently. Qwen2.5's differ by 128 rows.
_MAX_PADDING = 1024


def _spellings(model: str, revision: str | None) -> dict[int, str | None]:
    """Returns each token's spelling by its id, or nothing if there is no tokenizer.json.

    Added tokens map to None, because a base model and its chat model name them differently.
    """
    if (data := get_hf_file_bytes("tokenizer.json", model, revision)) is None:
        return {}
    try:
        tokenizer = Tokenizer.from_buffer(data)
    except ValueError as error:
        raise ValueError(
            f"The tokenizer.json of {model} is broken ({error}). Download it again."
        ) from None
    ordinary = {token_id: token for token, token_id in tokenizer.get_vocab().items()}
    return ordinary | dict.fromkeys(tokenizer.get_added_tokens_decoder())


def check(drafter: "ModelConfig", target: "ModelConfig") -> None:
    size, target_size = drafter.get_vocab_size(), target.get_vocab_size()
    differs = abs(size - target_size) > _MAX_PADDING
    example = ""
    in_drafter = _spellings(drafter.model, drafter.revision)
    if in_drafter or size < target_size:
        known = _spellings(target.tokenizer, target.tokenizer_revision)
        in_target = {token_id: token for token_id, token in known.items() if token is not None}
        # A smaller drafter must still have a row for each of the target's ordinary tokens.
        differs |= size < target_size and size <= max(in_target, default=0)
        moved = (n for n, token in in_target.items() if in_drafter.get(n, "") not in (token, None))
        if in_drafter and (first := min(moved, default=None)) is not None:
            differs = True
            example = (
                f": token {first} is {in_drafter.get(first)!r} in it, and not {in_target[first]!r}"
            )
    if differs:
        raise ValueError(
            f"The drafter's vocabulary ({size:,} tokens, {drafter.model}) is not the target's "
            f"({target_size:,}, {target.model}){example}. {REMEDY}"
        )
