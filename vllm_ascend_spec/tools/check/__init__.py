"""`vllm-ascend-spec check` tests what only the installed software and the device can show."""

from collections.abc import Callable
from dataclasses import dataclass

_LONGEST_DETAIL = 300


@dataclass(frozen=True)
class Finding:
    """The result of one check. Its fields are those of an entry in `check --json`."""

    name: str
    passed: bool | None  # None if the check could not be tried on this machine
    detail: str
    remedy: str | None = None

    @property
    def outcome(self) -> str:
        return {True: "ok", False: "FAILED", None: "not tried"}[self.passed]


class NotTried(Exception):
    """Raised by a check that cannot run. The message says what this machine lacks."""


def attempt(name: str, remedy: str, check: Callable[[], str]) -> Finding:
    """Runs `check`, which returns a description of what it found, or raises to fail."""
    try:
        return Finding(name, True, check())
    except NotTried as why:
        return Finding(name, None, str(why))
    except Exception as error:  # a driver may raise anything, and the other checks must go on
        detail = " ".join(str(error).split())[:_LONGEST_DETAIL] or type(error).__name__
        return Finding(name, False, detail, remedy)


def require(holds: object, problem: str) -> None:
    """Fails the current check with the message `problem`, unless `holds` is true."""
    if not holds:
        raise RuntimeError(problem)
