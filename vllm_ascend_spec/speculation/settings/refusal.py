"""The row of a table of refusals, and how such a table is read."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Generic, TypeVar

Subject = TypeVar("Subject")  # What a table examines, such as a `ModelConfig`.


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


def raise_first(problems: Iterable[str]) -> None:
    for problem in problems:
        raise ValueError(problem)
