"""Reads a grammar as xgrammar prints it, which is one form for schemas, tools, choices and regexes.

A rule is parsed when a reply first reaches it, so a large grammar costs only what is used of it.
The result may allow more than the grammar does. That can cost a draft, and never changes a reply.
"""

import re
from collections import deque
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

from vllm.v1.structured_output.backend_xgrammar import xgr

ANY_BYTE = 2**256 - 1
# A larger bound on repetitions counts as none, or each character of a string would be a new state.
_MOST_COUNTED = 16

_RULE = re.compile(r"^([\w.-]+)(?:\[.*?\])? ::= ", re.MULTILINE)
_WORD = re.compile(r'"(?:[^"\\]|\\.)*"|\[(?:[^\]\\]|\\.)*\]|\{\d+, -?\d+\}|\(=|[\w.-]+\(?|\S')
_ESCAPE = r"\\x[0-9a-fA-F]{2}|\\u[0-9a-fA-F]{4}|\\U[0-9a-fA-F]{8}|\\."
_RANGE = re.compile(rf"({_ESCAPE}|.)(?:-({_ESCAPE}|.))?", re.DOTALL)
_NAMED_ESCAPES = dict(zip("abefnrtv0", "\a\b\x1b\f\n\r\t\v\0", strict=True))


class CannotFollow(Exception):
    """A grammar is past a limit, or has a construct that is not known here."""


class Literal(NamedTuple):
    text: bytes
    done: int = 0  # So many of its bytes have been read.


class Repeat(NamedTuple):
    element: "Element"
    least: int
    most: int  # It is negative if there is no bound.


@dataclass(frozen=True)
class Choice:
    alternatives: tuple[tuple["Element", ...], ...]


@dataclass(frozen=True)
class Token:
    id: int


@dataclass(frozen=True)
class FreeText:
    """Any text that contains none of `excluded`."""

    excluded: tuple[bytes, ...]
    begun: bytes = b""  # The text so far ends with this start of an excluded string.


# A `str` names a rule, and an `int` is a set of bytes, with one bit for each.
Element: TypeAlias = Literal | Repeat | Choice | Token | FreeText | str | int


def byte_set(members: bytes | range) -> int:
    return sum(1 << byte for byte in set(members))


_NOT_ASCII = (byte_set(range(0xC2, 0xF5)), Repeat(byte_set(range(0x80, 0xC0)), 0, -1))


def _unescaped(text: str) -> str:
    def character(escape: re.Match[str]) -> str:
        kind, digits = escape[0][1], escape[0][2:]
        return chr(int(digits, 16)) if digits else _NAMED_ESCAPES.get(kind, kind)

    return re.sub(_ESCAPE, character, text)


def _literal(word: str) -> Literal:
    return Literal(_unescaped(word[1:-1]).encode(errors="replace"))


def _character_class(word: str) -> Element:
    """Is exact for ASCII, and allows all other characters if it allows one."""
    is_negated = word.startswith("[^")
    members, goes_beyond = 0, is_negated
    for first, last in _RANGE.findall(word[1 + is_negated : -1]):
        low, high = ord(_unescaped(first)), ord(_unescaped(last or first))
        members |= byte_set(range(low, min(high + 1, 128)))
        goes_beyond |= high >= 128
    members ^= (2**128 - 1) * is_negated
    return Choice(((members,), _NOT_ASCII)) if goes_beyond else members


def _dispatch(words: deque[str], by_tokens: bool) -> Element:
    """Reads a `TagDispatch`: free text, in which each trigger leads to its rule."""
    arguments = []
    depth = 1
    while depth := depth + (words[0] == "(") - (words[0] == ")"):
        arguments.append(words.popleft())
    words.popleft()
    arguments = [word for word in arguments if word not in "(),="]
    pairs = arguments[: arguments.index("loop_after_dispatch")]
    triggers = [Token(int(word)) if by_tokens else _literal(word) for word in pairs[::2]]
    text = FreeText(tuple(_literal(word).text for word in arguments if word.startswith('"')))
    tags = Choice(tuple(zip(triggers, pairs[1::2], strict=True)))
    if arguments[len(pairs) + 1] == "true":
        return Choice(((text, Repeat(Choice(((tags, text),)), 0, -1)),))
    return Choice(((text, Repeat(tags, 0, 1)),))


def _within_a_regex(element: Element, prefix: str, is_in_json: bool) -> Element:
    """Renames the rules that an element names. In a JSON string, no set has the closing quote."""
    if isinstance(element, Choice):
        return Choice(
            tuple(
                tuple(_within_a_regex(part, prefix, is_in_json) for part in sequence)
                for sequence in element.alternatives
            )
        )
    if isinstance(element, Repeat):
        return element._replace(element=_within_a_regex(element.element, prefix, is_in_json))
    if isinstance(element, int) and is_in_json:
        return element & ~byte_set(b'"')
    return prefix + element if isinstance(element, str) else element


def _element(word: str, words: deque[str]) -> Element:
    if word == "(":
        return _choice(words)
    if word.startswith('"'):
        return _literal(word) if word != '""' else Choice(((),))
    if word.startswith("["):
        return _character_class(word)
    if word in ("TagDispatch(", "TokenTagDispatch("):
        return _dispatch(words, by_tokens=word.startswith("Token"))
    if word in ("Token(", "ExcludeToken("):
        ids = [int(number) for number in iter(words.popleft, ")") if number != ","]
        return Choice(tuple((Token(i),) for i in ids)) if word == "Token(" else FreeText(())
    if word.endswith("("):
        raise CannotFollow(f"it uses {word})")
    return word


def _choice(words: deque[str]) -> Choice:
    """Reads alternatives up to a closing parenthesis."""
    alternatives: list[list[Element]] = [[]]
    for word in iter(words.popleft, ")"):
        sequence = alternatives[-1]
        if word == "|":
            alternatives.append([])
        elif word == "(=":  # A lookahead only speeds up xgrammar's masks.
            _choice(words)
        elif word == "*":
            sequence[-1] = Repeat(sequence[-1], 0, -1)
        elif word.startswith("{"):
            least, most = map(int, word[1:-1].split(","))
            if not 0 <= most <= _MOST_COUNTED:
                least, most = min(least, _MOST_COUNTED), -1
            sequence[-1] = Repeat(sequence[-1], least, most)
        elif isinstance(part := _element(word, words), Choice) and len(part.alternatives) == 1:
            sequence += part.alternatives[0]
        else:
            sequence.append(part)
    if len(alternatives) == len(alternatives[0]) == 1 and isinstance(alternatives[0][0], Choice):
        return alternatives[0][0]
    return Choice(tuple(map(tuple, alternatives)))


class Rules:
    def __init__(self, printed: str) -> None:
        parts = _RULE.split(printed)
        self._printed = dict(zip(parts[1::2], parts[2::2], strict=True))
        self._parsed: dict[str, Element] = {}
        # A rule that is one regex -> the regex's own rules, and whether it is in a JSON string.
        self._regexes: dict[str, tuple[Rules, bool]] = {}

    def __getitem__(self, name: str) -> Element:
        if name not in self._parsed:
            try:
                self._parsed[name] = self._parse(name)
            except (LookupError, ValueError, RuntimeError) as error:
                raise CannotFollow("xgrammar has printed it in an unknown form") from error
        return self._parsed[name]

    def _parse(self, name: str) -> Element:
        """The rules of a regex are named by its own rule, a slash, and their name within it."""
        outer, slash, inner = name.partition("/")
        if slash:
            rules, is_in_json = self._regexes[outer]
            return _within_a_regex(rules[inner], outer + slash, is_in_json)
        words = _WORD.findall(self._printed[name])
        if words[0] != "Regex(":
            return _choice(deque([*words, ")"]))
        rules = Rules(str(xgr.Grammar.from_regex(_unescaped(words[1][1:-1]))))
        self._regexes[name] = rules, "json_string" in words
        return self._parse(f"{name}/root")
