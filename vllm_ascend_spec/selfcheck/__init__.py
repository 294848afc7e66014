"""What `vllm-ascend-spec check` runs: everything that only the device at hand can show."""

from collections.abc import Callable
from dataclasses import dataclass

_LONGEST_DETAIL = 300


@dataclass(frozen=True)
class Finding:
    name: str
    passed: bool
    detail: str
    remedy: str | None = None


def attempt(name: str, remedy: str, check: Callable[[], str]) -> Finding:
    """`check` returns what it found, or raises."""
    try:
        return Finding(name, True, check())
    except Exception as error:  # whatever the driver raises is a finding
        detail = " ".join(str(error).split())[:_LONGEST_DETAIL] or type(error).__name__
        return Finding(name, False, detail, remedy)


def require(holds: object, problem: str) -> None:
    if not holds:
        raise RuntimeError(problem)
