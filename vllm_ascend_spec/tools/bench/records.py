"""What is asked of an engine, and what it measured."""

from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Load:
    prompts: list[list[int]]
    sampling: dict[str, Any]  # for vLLM's SamplingParams, with max_tokens
    concurrency: int = 1
    # Whether a new request replaces each that ends. If not, they all run to their end.
    steady: bool = True
    predictions: dict[int, str] = field(default_factory=dict)  # by the place of their prompt
    # Likewise: fields of a chat request, which outrank `sampling`.
    fields: dict[int, dict[str, Any]] = field(default_factory=dict)

    @property
    def requests(self) -> int:
        """That are timed. Enough to replace each open one, and to use each prompt."""
        return max(len(self.prompts), self.concurrency) if self.steady else len(self.prompts)


@dataclass(frozen=True)
class Plan:
    """What vLLM makes of a set-up's settings."""

    method: str
    spec: dict[str, Any]  # with its ceiling
    tunes: bool
    shared_lengths: list[int]  # which one engine serves as well as an engine of their own would
    extras: set[str]  # the keys that it could take as well, and does not give


@dataclass
class Timing:
    """One run of a load. Its clock stands still between the engine's turns."""

    seconds: float = 0.0
    tokens: int = 0
    replies: list[list[int]] = field(default_factory=list)  # those still open are cut short
    first_token_seconds: list[float] = field(default_factory=list)  # of each request
    decode_seconds: float = 0.0  # after its first token, summed over the requests
    decode_tokens: int = 0
    decode_steps: int = 0  # likewise summed
    request_seconds: float = 0.0  # each step's time, times the requests that the engine held
    accepted: list[int] = field(default_factory=list)  # drafts, by position
    verified: list[int] = field(default_factory=list)

    @property
    def speed(self) -> float:
        return self.tokens / self.seconds
