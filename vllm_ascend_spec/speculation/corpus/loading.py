"""Turns the setting `corpus` into tokens and their index, so that no worker needs the files."""

import re
import time
from array import array
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING

import numpy as np
from vllm.config import ModelConfig
from vllm.tokenizers import cached_tokenizer_from_config

from vllm_ascend_spec.logs import logger
from vllm_ascend_spec.speculation.corpus import files, index
from vllm_ascend_spec.speculation.corpus.files import Document, refusal

if TYPE_CHECKING:
    from vllm.tokenizers import TokenizerLike

# A text that would need more characters per token to fit is refused before it is tokenized.
_MAX_CHARACTERS_PER_TOKEN = 12
# A tokenizer takes some 150 bytes of memory for each byte of text, so it is given pieces.
_CHARACTERS_PER_PIECE = 2**16
# Tokenizers split before a space between two words anyway.
_BETWEEN_WORDS = re.compile(r"(?<=\w) (?=\w)")


def _too_large(document: Document, limit: str) -> ValueError:
    return refusal(
        document.where, f"goes past the limit of {limit}. Keep the text that replies repeat most."
    )


def _read_all(given: object) -> list[Document]:
    """Reads every file before any is tokenized, so that a fault in the last shows at once."""
    documents, size = [], 0
    most = index.MAX_TOKENS * _MAX_CHARACTERS_PER_TOKEN
    for document in files.read(given):
        documents.append(document)
        if (size := size + len(document.content)) > most:
            raise _too_large(document, f"{most:,} characters, for {index.MAX_TOKENS:,} tokens")
    return documents


def _pieces(text: str) -> Iterator[str]:
    start = 0
    while start < len(text):
        end = start + _CHARACTERS_PER_PIECE
        if gap := _BETWEEN_WORDS.search(text, end, end + _CHARACTERS_PER_PIECE):
            end = gap.start()
        yield text[start:end]
        start = end


def _encoded(document: Document, tokenizer: "TokenizerLike | None") -> Iterator[list[int]]:
    if not isinstance(document.content, str):
        yield document.content
        return
    if tokenizer is None:
        raise refusal(document.where, "is text, but the engine has no tokenizer. Give token_ids.")
    for piece in _pieces(document.content):
        # JSON can hold half a surrogate pair, which no tokenizer takes.
        text = piece.encode(errors="replace").decode()
        # No piece is that long. With no bound, transformers warns of one past the model's context.
        yield tokenizer.encode(
            text, truncation=True, max_length=index.MAX_TOKENS, add_special_tokens=False
        )


def tokenize(
    documents: Iterable[Document], tokenizer: "TokenizerLike | None", vocab_size: int
) -> np.ndarray:
    """Returns the documents' tokens as int32, with an END after each."""
    tokens = array("i")
    for document in documents:
        for ids in filter(None, _encoded(document, tokenizer)):
            if (stray := min(ids)) < 0 or (stray := max(ids)) >= vocab_size:
                problem = f"has the token id {stray}, but the model's are 0 to {vocab_size - 1:,}"
                raise refusal(document.where, f"{problem}. Give text, or ids of this model.")
            tokens.extend(ids)
            if len(tokens) >= index.MAX_TOKENS:
                raise _too_large(document, f"{index.MAX_TOKENS:,} tokens")
        tokens.append(index.END)
    return np.frombuffer(tokens, np.int32)


def load(given: object, target: ModelConfig) -> index.Corpus:
    started = time.monotonic()
    documents = _read_all(given)
    tokens = tokenize(documents, cached_tokenizer_from_config(target), target.get_vocab_size())
    del documents  # The index needs the memory.
    corpus = index.build(tokens)
    logger.info(
        "Indexed the corpus in %.1f s: %s. It drafts for every request, whatever its cache_salt, "
        "so any user can find out its text.",
        time.monotonic() - started,
        corpus.describe(),
    )
    return corpus
