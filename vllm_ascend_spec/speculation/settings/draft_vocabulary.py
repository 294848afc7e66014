"""Reads and writes a draft vocabulary: a file of the tokens that a drafter may propose.

docs/methods.md gives its format.
"""

import json
import os
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from vllm.config import ModelConfig
from vllm.tokenizers import cached_tokenizer_from_config

from vllm_ascend_spec.logs import logger
from vllm_ascend_spec.speculation.catalog import DRAFT_VOCABULARY

if TYPE_CHECKING:
    from vllm.tokenizers import TokenizerLike

FORMAT = "vllm-ascend-spec draft vocabulary"
VERSION = 1
LARGEST_FILE = 32 * 2**20  # bytes
_REMEDY = "`vllm-ascend-spec bench` makes one, and docs/methods.md gives the format."


def as_text(tokens: Iterable[int], tokenizer: "TokenizerLike") -> str:
    """Returns the contents of a file that lists these token ids."""
    ids = sorted(set(tokens))
    spellings = zip(ids, tokenizer.convert_ids_to_tokens(ids), strict=True)
    listed = {token_id: spelling for token_id, spelling in spellings if spelling is not None}
    # The text is pure ASCII, so an editor cannot save it in a wrong encoding.
    return json.dumps({"format": FORMAT, "version": VERSION, "tokens": listed}, indent=0) + "\n"


def _refusal(path: Path, problem: str, remedy: str = _REMEDY) -> ValueError:
    return ValueError(f"The {DRAFT_VOCABULARY} {path} {problem}. {remedy}")


def _read_json(path: Path) -> Any:
    try:
        with path.open("rb") as file:
            data = file.read(LARGEST_FILE + 1)
    except OSError as error:
        raise _refusal(path, f"cannot be read: {error.strerror}", "Check the path.") from None
    if len(data) > LARGEST_FILE:
        raise _refusal(path, "is over 32 MiB, so it is no list of tokens")
    try:
        return json.loads(data)
    except (ValueError, RecursionError) as error:
        raise _refusal(path, f"is not valid JSON ({error})") from None


def read(path: Path) -> dict[int, str]:
    """Returns the spelling of each token in the file, by its id."""
    found = _read_json(path)
    if not isinstance(found, dict) or found.get("format") != FORMAT:
        raise _refusal(path, f'lacks "format": "{FORMAT}"')
    if (version := found.get("version")) not in (VERSION, str(VERSION)):
        raise _refusal(
            path,
            f"has version {version!r}, and this release reads version {VERSION}",
            "Upgrade vllm-ascend-spec, or make the list again with this release's `bench`.",
        )
    if not isinstance(tokens := found.get("tokens"), dict) or not tokens:
        raise _refusal(path, 'lists nothing under "tokens", as in {"13": "."}')
    for token_id, spelling in tokens.items():
        if not (token_id.isdecimal() and len(token_id) < 10 and isinstance(spelling, str)):
            entry = json.dumps({token_id: spelling})[:60]
            raise _refusal(path, f"has {entry}, which is not an id and its token's spelling")
    return {int(token_id): spelling for token_id, spelling in tokens.items()}


def _check_tokenizer(path: Path, listed: dict[int, str], target: ModelConfig) -> None:
    """Refuses a file whose ids and spellings do not match the target's tokenizer."""

    def refuse(example: str) -> None:
        problem = f"was made for another tokenizer than that of {target.model}: {example}"
        raise _refusal(path, problem, "Make one for this model with `vllm-ascend-spec bench`.")

    if (last := max(listed)) >= (size := target.get_vocab_size()):
        refuse(f"it lists token {last}, and the model has {size:,}")
    if (tokenizer := cached_tokenizer_from_config(target)) is None:
        logger.warning("With no tokenizer, nothing checks that %s was made for this model.", path)
        return
    # A base model and its chat model name the added tokens differently.
    ordinary = sorted(listed.keys() - set(tokenizer.get_added_vocab().values()))
    for token_id, spelling in zip(ordinary, tokenizer.convert_ids_to_tokens(ordinary), strict=True):
        if spelling != listed[token_id]:
            refuse(f"token {token_id} is {listed[token_id]!r} in it, and not {spelling!r}")


def load(given: object, target: ModelConfig) -> tuple[int, ...]:
    """Returns the sorted ids in the file that the user has named, if it was made for the target."""
    if not isinstance(given, str | os.PathLike):
        raise ValueError(f"{DRAFT_VOCABULARY} is {given!r:.60}. Give a file's path: {_REMEDY}")
    path = Path(os.path.expanduser(given))
    listed = read(path)
    _check_tokenizer(path, listed, target)
    return tuple(sorted(listed))
