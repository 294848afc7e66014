"""The records that pass between `bench` and an engine's process."""

from collections.abc import Container
from dataclasses import dataclass, field, replace
from typing import Any


@dataclass(frozen=True)
class Load:
    """The requests to time an engine on."""

    prompts: list[list[int]]  # token ids
    sampling: dict[str, Any]  # arguments of vLLM's SamplingParams, including max_tokens
    concurrency: int = 1
    # A steady load is timed only while `concurrency` requests are open. Otherwise, every request
    # runs to its end.
    steady: bool = True
    predictions: dict[int, str] = field(default_factory=dict)  # by the index of the prompt
    # Fields of a chat request, by the index of the prompt. They override `sampling`. They may
    # include `messages`, which a reasoning parser reads.
    fields: dict[int, dict[str, Any]] = field(default_factory=dict)
    # Arguments of SamplingParams, by the index of the prompt, such as `structured_outputs` or
    # `max_tokens`. They override both `sampling` and `fields`.
    own_sampling: dict[int, dict[str, Any]] = field(default_factory=dict)

    @property
    def requests(self) -> int:
        """The number of timed requests: one a prompt, and in a steady load at least a batch."""
        return max(len(self.prompts), self.concurrency) if self.steady else len(self.prompts)

    def only(self, indices: list[int]) -> "Load":
        """Returns the load of those prompts alone."""

        def renumbered(values: dict[int, Any]) -> dict[int, Any]:
            return {new: values[old] for new, old in enumerate(indices) if old in values}

        return replace(
            self,
            prompts=[self.prompts[index] for index in indices],
            predictions=renumbered(self.predictions),
            fields=renumbered(self.fields),
            own_sampling=renumbered(self.own_sampling),
        )


@dataclass(frozen=True)
class Plan:
    """A speculative config as vLLM resolves it, and the variations that `bench` can try."""

    method: str
    spec: dict[str, Any]  # always has num_speculative_tokens
    tunes: bool  # whether the draft length tunes itself
    # The fixed draft lengths that this config's engine runs as fast as a dedicated engine would.
    shared_lengths: list[int]
    extras: set[str]  # the keys of `--extras` that the method takes and the config leaves out


@dataclass
class RequestTiming:
    """One request's part in a run. Its figures count only what fell into the timed steps."""

    prompt: int  # the index of its prompt
    reply: list[int] = field(default_factory=list)
    seconds: float = 0.0  # Each step's duration is split evenly between the open requests.
    tokens: int = 0
    decode_tokens: int = 0
    decode_steps: int = 0


@dataclass
class Timing:
    """The measurements of one run of a load. The clock stops between the engine's turns."""

    seconds: float = 0.0
    tokens: int = 0
    replies: list[list[int]] = field(default_factory=list)  # cut short if still open at the end
    first_token_seconds: list[float] = field(default_factory=list)  # one for each request
    # These three count what follows a request's first output, summed over the requests.
    decode_seconds: float = 0.0
    decode_tokens: int = 0
    decode_steps: int = 0
    request_seconds: float = 0.0  # the sum over steps of duration times running requests
    # Counts of draft tokens, by their position in the draft.
    accepted: list[int] = field(default_factory=list)
    verified: list[int] = field(default_factory=list)
    # Every request that was open in a timed step, including those that filled the first batch.
    requests: list[RequestTiming] = field(default_factory=list)

    def of_prompts(self, prompts: Container[int]) -> "Timing":
        """Returns the seconds, tokens and steps of the requests for those prompts."""
        own = [request for request in self.requests if request.prompt in prompts]
        return Timing(
            seconds=sum(request.seconds for request in own),
            tokens=sum(request.tokens for request in own),
            decode_tokens=sum(request.decode_tokens for request in own),
            decode_steps=sum(request.decode_steps for request in own),
            requests=own,
        )

    @property
    def speed(self) -> float:
        """Tokens a second."""
        return self.tokens / self.seconds

    @property
    def decode_speed(self) -> float:
        """One request's tokens a second, leaving out its prefill and its first token."""
        return self.decode_tokens / self.decode_seconds
