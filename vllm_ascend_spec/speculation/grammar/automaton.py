"""A deterministic automaton over bytes, whose states are made as replies reach them.

xgrammar's matcher cannot say that it is in a state that it has been in before, so whatever was
worked out from it could not be kept. Here each state is one object, whichever reply reaches it.
"""

import math
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from vllm_ascend_spec.speculation.grammar.ebnf import (
    ANY_BYTE,
    CannotFollow,
    Choice,
    Element,
    FreeText,
    Literal,
    Repeat,
    Rules,
    Token,
    byte_set,
)

WHITESPACE = b" \n\r\t"
MAX_ALTERNATIVES = 4096  # The most ways to go on that one state may have, counting rules entered.
_FREE_WHITESPACE = (byte_set(WHITESPACE), byte_set(b" \n\t"))
_MANY_BYTES = 48  # A state that allows so many bytes is in free text.


class OverBudget(Exception):
    """This step may take no more work. What was finished is kept."""


@dataclass
class Budget:
    """The work that is left to a step. A unit takes a few microseconds, and keeps a few objects."""

    left: float = math.inf


@dataclass(eq=False, slots=True)
class _Stack:
    """One way to go on: an element, and what follows it. Equal stacks are one object."""

    top: Element
    rest: "_Stack | None"


@dataclass(eq=False, slots=True)
class State:
    stacks: tuple[_Stack, ...]
    # The literals that may come next. Of an object's optional keys, the earliest is first.
    literals: list[Literal]
    tokens: list[int]  # The tokens that the grammar names here by their ids.
    allowed: int  # The bytes that may come next, one bit for each.
    is_gap: bool  # Any whitespace may come here.
    is_free_text: bool
    may_end: bool
    successors: dict[int | Token, "State | None"] = field(default_factory=dict)


class Automaton:
    def __init__(self, rules: Rules, budget: Budget) -> None:
        self._budget = budget
        self._rules = rules
        self._stacks: dict[tuple[Element, _Stack | None], _Stack] = {}
        self._states: dict[tuple[tuple[_Stack, ...], bool], State] = {}
        self.work = 0  # All that was ever spent on it.
        self.start = self._state([self._push(["root"], None)])

    def spend(self, work: int) -> None:
        """Counts work that is about to be done, unless the budget is used up."""
        if self._budget.left <= 0:
            raise OverBudget
        self.count(work)

    def count(self, work: int) -> None:
        self._budget.left -= work
        self.work += work

    def after(self, state: State, symbol: int | Token) -> State | None:
        """Returns the state after a byte or a named token, or None if that may not come."""
        if symbol not in state.successors:
            self.spend(len(state.stacks))
            moved = [rest for stack in state.stacks for rest in self._read(stack, symbol)]
            state.successors[symbol] = self._state(moved) if moved else None
        return state.successors[symbol]

    def _push(self, elements: Sequence[Element], stack: _Stack | None) -> _Stack | None:
        for element in reversed(elements):
            key = element, stack
            stack = self._stacks.get(key) or self._stacks.setdefault(key, _Stack(*key))
        return stack

    def _read(self, stack: _Stack, symbol: int | Token) -> list[_Stack | None]:
        """Returns what is left of the stack after the symbol, or nothing if it does not fit."""
        top, rest = stack.top, stack.rest
        if isinstance(symbol, Token) or isinstance(top, Token):
            return [rest] if top == symbol else []
        if isinstance(top, int):
            return [rest] if top >> symbol & 1 else []
        if isinstance(top, Literal):
            if top.text[top.done] != symbol:
                return []
            is_over = top.done + 1 == len(top.text)
            return [rest if is_over else self._push([Literal(top.text, top.done + 1)], rest)]
        assert isinstance(top, FreeText)
        begun = top.begun + bytes([symbol])
        if begun.endswith(top.excluded):
            return []
        while begun and not any(text.startswith(begun) for text in top.excluded):
            begun = begun[1:]
        return [self._push([replace(top, begun=begun)], rest)]

    def _unfolded(self, stack: _Stack) -> list[_Stack | None]:
        """Returns the stacks that this one stands for without reading anything."""
        top, rest = stack.top, stack.rest
        if isinstance(top, str):
            top = self._rules[top]
        if isinstance(top, Choice):
            return [self._push(sequence, rest) for sequence in top.alternatives]
        if isinstance(top, Repeat):
            again = Repeat(top.element, max(top.least - 1, 0), max(top.most - 1, -1))
            more = [self._push([top.element, again], rest)] if top.most else []
            return more if top.least else [*more, rest]
        return [rest] if isinstance(top, FreeText) else []

    def _state(self, stacks: list[_Stack | None]) -> State:
        seen: dict[_Stack | None, None] = {}  # None is the end of the grammar.
        for first in stacks:
            # xgrammar nests an object's later keys deeper, so breadth first keeps them in order.
            queue = deque([first])
            while queue:
                if (stack := queue.popleft()) not in seen:
                    seen[stack] = None
                    queue += self._unfolded(stack) if stack else []
                if len(seen) + len(queue) > MAX_ALTERNATIVES:
                    self.count(MAX_ALTERNATIVES)
                    raise CannotFollow(
                        f"it is left-recursive, or has over {MAX_ALTERNATIVES} ways to go on"
                    )
        self.count(len(seen))
        ready = tuple(s for s in seen if s and not isinstance(s.top, str | Choice | Repeat))
        key = ready, None in seen
        return self._states.get(key) or self._states.setdefault(key, _described(*key))


def _described(stacks: tuple[_Stack, ...], may_end: bool) -> State:
    tops = [stack.top for stack in stacks]
    literals = [top for top in tops if isinstance(top, Literal)]
    allowed = byte_set(bytes(literal.text[literal.done] for literal in literals))
    for top in tops:
        allowed |= top if isinstance(top, int) else ANY_BYTE * isinstance(top, FreeText)
    is_free_text = allowed.bit_count() >= _MANY_BYTES
    return State(
        stacks,
        literals,
        tokens=[top.id for top in tops if isinstance(top, Token)],
        allowed=allowed,
        is_gap=not is_free_text and any(top in _FREE_WHITESPACE for top in tops),
        is_free_text=is_free_text,
        may_end=may_end,
    )
