"""Works out what to draft at a place in a grammar, after each token that is likely there."""

from collections.abc import Iterator
from itertools import islice
from typing import NamedTuple

import numpy as np

from vllm_ascend_spec.speculation.grammar import guesses
from vllm_ascend_spec.speculation.grammar.automaton import Automaton, Budget, State
from vllm_ascend_spec.speculation.grammar.ebnf import Rules, Token
from vllm_ascend_spec.speculation.grammar.layout import OPENERS, Layout
from vllm_ascend_spec.speculation.grammar.table import ANY_TOKEN, MAX_ROWS, Draft, as_rows
from vllm_ascend_spec.speculation.grammar.vocabulary import Vocabulary

_LEAST_CHANCE = 0.3  # A draft's first token is at least so likely,
_LEAST_SHARE = 0.4  # and each later one keeps this share of that chance.
_BYTES_PER_TOKEN = 6  # A draft of k tokens is cut from a text of k times so many bytes.
_MOST_LITERALS = 16  # Of so many of a state's literals, the first token gets a row.
_LONGEST_TOKEN = 48  # In bytes.
_MOST_SPACES = 2  # So many tokens of unexpected whitespace get a row, once a reply has a style.
_WORK_OF_ENCODING = 20
_CHARACTERS_PER_WORK = 32  # The work of printing and splitting a grammar.


class Place(NamedTuple):
    state: State
    layout: Layout


class Continuations:
    """Serves all requests with one grammar, and keeps what it has worked out."""

    def __init__(self, printed: str, vocabulary: Vocabulary, max_k: int, budget: Budget) -> None:
        self._automaton = Automaton(Rules(printed), budget)
        self._automaton.count(len(printed) // _CHARACTERS_PER_WORK)
        self._vocabulary = vocabulary
        self._max_k = max_k
        self.start = Place(self._automaton.start, Layout())
        self._drafts: dict[Place, Draft] = {}
        self.known_rows: dict[Place, np.ndarray] = {}

    @property
    def work(self) -> int:
        """The work done so far. The memory that is held is in proportion to it."""
        return self._automaton.work

    def after(self, place: Place, token: int) -> Place | None:
        """Returns the place after a token, or None if the grammar forbids that."""
        if token in place.state.tokens:
            state = self._automaton.after(place.state, Token(token))
            return Place(state, place.layout) if state else None
        texts = self._vocabulary.texts
        return self._after_text(place, texts[token]) if 0 <= token < len(texts) else None

    def _after_text(self, place: Place, text: bytes) -> Place | None:
        state, layout = place
        for byte in text:
            following = state.successors.get(byte) or self._automaton.after(state, byte)
            if following is None:
                return None
            state, layout = following, layout.after(byte, state, following)
        return Place(state, layout)

    def add_rows(self, place: Place, bitmask: np.ndarray) -> None:
        """Adds a place to `known_rows`. `bitmask` has the tokens that may come there."""
        # vLLM masks nothing after a draft token that the grammar forbids and the automaton allows.
        if place in self.known_rows or (not place.state.is_free_text and (bitmask == -1).all()):
            return
        self._automaton.spend(MAX_ROWS)
        usual = self._after_a_usual_token(place)
        drafts: dict[int, Draft] = {}
        for token in islice(dict.fromkeys(self._likely_tokens(place, bitmask)), MAX_ROWS - 1):
            if (following := self.after(place, token)) and following != usual:
                drafts[token] = self.draft(following)
        if usual and (draft := self.draft(usual)).tokens:
            drafts[ANY_TOKEN] = draft
        else:
            drafts = {token: draft for token, draft in drafts.items() if draft.tokens}
        self.known_rows[place] = as_rows(drafts, self._max_k)

    def _after_a_usual_token(self, place: Place) -> Place | None:
        """In free text and in a number, nearly all tokens lead to one place."""
        if place.state.is_free_text:
            return self._after_text(place, b"z")
        is_number = place.state.allowed & guesses.DIGITS == guesses.DIGITS
        return self._after_text(place, b"1") if is_number else None

    def _likely_tokens(self, place: Place, bitmask: np.ndarray) -> Iterator[int]:
        """A tokenizer gives its commoner tokens lower ids, so those come first."""
        state, vocabulary = place.state, self._vocabulary
        yield from self.draft(place).tokens[:1]
        yield from state.tokens
        literals = dict.fromkeys(text[done:] for text, done in state.literals[:_MOST_LITERALS])
        for text in literals:
            yield from vocabulary.encode(text[:_LONGEST_TOKEN])[:1]
        if state.is_free_text:
            exits = {text[0] for text in literals if not text[:1].isalnum()} - {ord("\\")}
            if not exits:
                return
            tokens = np.sort(np.concatenate([vocabulary.containing(byte) for byte in exits]))
            tokens = tokens[bitmask[tokens // 32] >> tokens % 32 & 1 == 1]
        else:
            tokens = np.unpackbits(bitmask.view(np.uint8), bitorder="little").nonzero()[0]
        spaces = MAX_ROWS // 2 if place.layout.last in OPENERS else _MOST_SPACES
        for token in tokens[tokens < len(vocabulary.texts)][: 8 * MAX_ROWS].tolist():
            text = vocabulary.texts[token]
            if state.is_gap and text.isspace():
                spaces -= 1
                if spaces < 0:
                    continue
            if state.is_free_text and text.startswith(b"\\"):
                continue
            yield token

    def draft(self, place: Place) -> Draft:
        if (draft := self._drafts.get(place)) is None:
            self._automaton.spend(1)
            text, chances = self._likeliest_text(place)
            if not text or chances[0] < _LEAST_CHANCE:
                return self._drafts.setdefault(place, Draft((), 0.0))
            self._automaton.count(_WORK_OF_ENCODING + len(text))
            tokens: list[int] = []
            end, first_chance = 0, 0.0
            for token in self._vocabulary.encode(text)[: self._max_k]:
                end += len(self._vocabulary.texts[token])
                chance = chances[end - 1]
                first_chance = first_chance or chance
                if chance < (_LEAST_SHARE * first_chance if tokens else _LEAST_CHANCE):
                    break
                tokens.append(token)
            draft = self._drafts[place] = Draft(tuple(tokens), first_chance)
        return draft

    def _likeliest_text(self, start: Place) -> tuple[bytes, list[float]]:
        """Returns a text, and the chance that the reply agrees with it up to each byte.

        The text goes a little past its likely part, as a token may reach across the end of that.
        """
        text, chance = b"", 1.0
        chances: list[float] = []
        place: Place | None = start
        while place and (place.state.allowed or place.state.tokens):
            state, layout = place
            if len(text) > _BYTES_PER_TOKEN * (self._max_k + 2):
                chances[-1] = 0.0
                break
            chance *= guesses.GOES_ON if state.may_end and not state.is_free_text else 1.0
            if state.tokens and not state.allowed:
                piece, chance = self._vocabulary.texts[state.tokens[0]], chance / len(state.tokens)
                place = self.after(place, state.tokens[0]) if piece else None
            else:
                byte, odds = guesses.next_byte(state, layout)
                space, odds_of_space = layout.space_before(byte) if state.is_gap else (b"", 1.0)
                if space:  # It is sure to come only if it does not depend on the byte.
                    sure = layout.last in b"{[,:" and layout.last
                    chance *= odds_of_space * (1.0 if sure else odds)
                    text, chances = text + space, chances + [chance] * len(space)
                    place = self._after_text(place, space)
                    odds, odds_of_space = odds if sure else 1.0, 1.0
                piece, chance = bytes([byte]), chance * odds * odds_of_space
                place = place and self._after_text(place, piece)
            text, chances = text + piece, chances + [chance] * len(piece)
            if not chances or chances[0] < _LEAST_CHANCE or chance < _LEAST_SHARE * chances[0] / 2:
                break
        return text, chances
