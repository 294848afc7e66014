"""The row of a table of refusals, and how such a table is read."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Generic, TypeVar

Subject = TypeVar("Subject")  # What a table examines, such as a `ModelConfig`.
_collected: ContextVar[list[str] | None] = ContextVar("collected", default=None)


@dataclass(frozen=True)
class Refusal(Generic[Subject]):
    when: Callable[[Subject], object]
    cause: str | Callable[[Subject], str]  # It is a function if it quotes the subject.
    remedy: str


def problems_in(subject: Subject, table: Iterable[Refusal[Subject]]) -> Iterator[str]:
    """Yields the message of each refusal that applies, in the table's order."""
    for refusal in table:
        if refusal.when(subject):
            cause = refusal.cause if isinstance(refusal.cause, str) else refusal.cause(subject)
            yield f"{cause} {refusal.remedy}"


@contextmanager
def collecting() -> Iterator[list[str]]:
    """Gives a list that receives the block's refusals, none of which is then raised.

    Start-up goes on past each one and so reaches the next. What it builds is not fit to serve.
    """
    found: list[str] = []
    token = _collected.set(found)
    try:
        yield found
    finally:
        _collected.reset(token)


def collect(problems: Iterable[str]) -> bool:
    """Hands the problems to the enclosing `collecting` block, and tells whether there is one."""
    if (found := _collected.get()) is not None:
        found.extend(problems)
    return found is not None


@contextmanager
def independent_check() -> Iterator[None]:
    """Marks a block whose result the rest does not need, so that `collecting` can go on past it."""
    try:
        yield
    except ValueError as error:
        if not collect([str(error)]):
            raise


def raise_first(problems: Iterable[str]) -> None:
    if not collect(problems):
        for problem in problems:
            raise ValueError(problem)
