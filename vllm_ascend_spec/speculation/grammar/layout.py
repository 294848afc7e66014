"""Learns how a reply uses the whitespace that its grammar leaves free, and predicts more of it."""

from typing import NamedTuple

from vllm_ascend_spec.speculation.grammar.automaton import WHITESPACE, State

OPENERS, CLOSERS = b"{[", b"}]"
_MARKS = b"{[,:>"  # The whitespace in a gap depends on which of these came before it.
_NOTHING, _OTHER = 0, 1  # These stand for a mark at the start of a reply, and for any other byte.
_LONGEST_SPACE = 64
_USUAL_INDENT = b"\n  "
# The chances that the whitespace is as predicted, with and without an example in this reply.
_SEEN, _GUESSED = 1.0, 0.6


class _Container(NamedTuple):
    opener: int
    space: bytes = b""  # What followed the opener. If it breaks the line, each item starts so.


_OUTSIDE = _Container(_NOTHING, b"\n")


def _context(before: int, after: int) -> tuple[int, int]:
    """Returns what decides a gap's whitespace, apart from indentation."""
    return before, after if before not in b"{[,:" and after in b",:<" else _OTHER


class Layout(NamedTuple):
    """It is a value, so replies in one style share the drafts that were worked out for it."""

    containers: tuple[_Container, ...] = ()  # The open objects and arrays, outermost first.
    habits: frozenset[tuple[tuple[int, int], bytes]] = frozenset()  # (context, its last whitespace)
    last: int = _NOTHING  # The last byte but whitespace, if it was a mark.
    space: bytes = b""  # The whitespace since then.
    is_at_key: bool = False

    def after(self, byte: int, before: State, after: State) -> "Layout":
        """`before` and `after` are the automaton's states on either side of the byte."""
        if not (before.is_gap or after.is_gap):
            return self if self.last == _OTHER else self._replace(last=_OTHER, space=b"")
        if byte in WHITESPACE:
            return self._replace(space=(self.space + bytes([byte]))[:_LONGEST_SPACE])
        containers, habits = self.containers, self.habits
        if before.is_gap and byte in CLOSERS:
            containers = containers[:-1]
        elif before.is_gap:
            habits = self._with_habit(byte)
            if self.last in OPENERS and containers:
                containers = (*containers[:-1], _Container(self.last, self.space))
        last = byte if after.is_gap and byte in _MARKS else _OTHER
        if last in OPENERS:
            # An object that starts a reply is laid out as if it were in an indented one.
            is_embedded = not containers and self.last != _NOTHING
            habits |= {((last, _OTHER), b"")} if is_embedded and not habits else set()
            containers += (_Container(last),)
        in_object = bool(containers) and containers[-1].opener == ord("{")
        is_at_key = self.is_at_key if last == _OTHER else in_object and last in b"{,"
        return Layout(containers, habits, last, b"", is_at_key)

    def _with_habit(self, byte: int) -> frozenset[tuple[tuple[int, int], bytes]]:
        context, space = _context(self.last, byte), self.space
        if b"\n" in space and self.last in b"{[,":  # Indentation is kept with the container.
            if self.last not in OPENERS:
                return self.habits
            space = b"\n"
        return frozenset((dict(self.habits) | {context: space}).items())

    def space_before(self, byte: int) -> tuple[bytes, float]:
        """Returns the whitespace that is still to come in this gap, and its chance."""
        whole, chance = self._whole_space(byte)
        if whole.startswith(self.space):
            return whole[len(self.space) :], chance
        # The reply has left its habit. Most tokenizers end an indentation with a separate space.
        return b" " * self.space.endswith(b" "), _GUESSED

    def _whole_space(self, byte: int) -> tuple[bytes, float]:
        outer, parent, own = (_OUTSIDE, _OUTSIDE, _OUTSIDE, *self.containers)[-3:]
        habits = dict(self.habits)
        habit = habits.get(_context(self.last, byte))
        if byte in CLOSERS:
            if b"\n" not in own.space:
                return own.space, _SEEN
            return parent.space if b"\n" in parent.space else b"\n", _SEEN
        if self.last in OPENERS:
            if b"\n" not in parent.space or habit not in (None, b"\n"):
                return (habit or b"").strip(b"\n"), _SEEN if parent is not _OUTSIDE else _GUESSED
            if parent is _OUTSIDE:
                return _USUAL_INDENT, _SEEN if self.space else _GUESSED
            return parent.space + parent.space.removeprefix(outer.space), _SEEN
        if self.last == ord(",") and self.containers and b"\n" in own.space:
            return own.space, _SEEN
        if habit is not None:
            return habit, _SEEN
        if self.last in b",:":
            return habits.get((ord(":"), _OTHER), b" "), _SEEN
        # Between two tags of a tool call, most models break the line.
        return (b"\n", _GUESSED) if (self.last, byte) == tuple(b"><") else (b"", _SEEN)
