"""Turns tokens into bytes, and a continuation's text into the tokens that a model would write."""

from collections.abc import Sequence
from functools import lru_cache
from itertools import accumulate

import numpy as np
from vllm.tokenizers import TokenizerLike

_CACHED_TEXTS = 8192


class Vocabulary:
    def __init__(self, tokenizer: TokenizerLike, texts: Sequence[bytes]) -> None:
        """`texts` has the bytes of each token."""
        self._tokenizer = tokenizer
        self.texts = texts
        self.encode = lru_cache(_CACHED_TEXTS)(self._encode)
        self.containing = lru_cache(256)(self._containing)

    def _encode(self, text: bytes) -> tuple[int, ...]:
        """Returns tokens that spell a start of the text, which follows other text."""
        # A SentencePiece tokenizer puts a space before a text, so a line break takes that space.
        for lead in (b"", b"\n"):
            whole = (lead + text).decode(errors="ignore")
            tokens = self._tokenizer.encode(whole, add_special_tokens=False)
            spelled = [self.texts[token] for token in tokens if token < len(self.texts)]
            ends = [0, *accumulate(map(len, spelled))]
            joined = b"".join(spelled)
            start = joined.find(lead) + len(lead)
            if len(spelled) == len(tokens) and start in ends and text.startswith(joined[start:]):
                return tuple(tokens[ends.index(start) :])
        return ()

    def _containing(self, byte: int) -> np.ndarray:
        """Returns the tokens that contain the byte, in the order of their ids."""
        return np.array([i for i, text in enumerate(self.texts) if byte in text], dtype=np.int64)
