"""What `vllm-ascend-spec check` runs: everything that only the device at hand can show."""

from collections.abc import Callable
from dataclasses import dataclass

_LONGEST_DETAIL = 300


@dataclass(frozen=True)
class Finding:
    name: str
    passed: bool | None  # None: it could not be tried here
    detail: str
    remedy: str | None = None

    @property
    def outcome(self) -> str:
        return {True: "ok", False: "FAILED", None: "not tried"}[self.passed]


class NotTried(Exception):
    """Its text says what this machine lacks for a check."""


def attempt(name: str, remedy: str, check: Callable[[], str]) -> Finding:
    """`check` returns what it found, or raises."""
    try:
        return Finding(name, True, check())
    except NotTried as why:
        return Finding(name, None, str(why))
    except Exception as error:  # whatever the driver raises is a finding
        detail = " ".join(str(error).split())[:_LONGEST_DETAIL] or type(error).__name__
        return Finding(name, False, detail, remedy)


def require(holds: object, problem: str) -> None:
    if not holds:
        raise RuntimeError(problem)
