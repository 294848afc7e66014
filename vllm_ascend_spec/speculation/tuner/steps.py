"""How a step is described to the tuner: what the device runs, with its padding."""

from typing import NamedTuple, Protocol


class Forward(NamedTuple):
    """The target's forward pass."""

    requests: int
    rows: int
    eager: bool


class Drafting(NamedTuple):
    """The proposer's work."""

    requests: int = 0
    draft_steps: int = 0  # Forward passes of the drafter. A lookup counts as one.
    eager_steps: int = 0  # Those of them that run outside a graph.


Shape = tuple[Forward, Drafting]


def stopped_after(shape: Shape, draft_steps: int) -> Shape:
    """Returns the shape of a step whose drafter has stopped early, after so many draft steps."""
    forward, (requests, planned, eager_steps) = shape
    if not 0 < draft_steps < planned:
        return shape
    return forward, Drafting(requests, draft_steps, min(eager_steps, draft_steps))


class Work(NamedTuple):
    """Everything that a step's time is predicted from."""

    shape: Shape
    context: int  # The sum of the requests' KV lengths.
    requests: int = 0
    prefilled: int = 0  # Prompt tokens.
    caught_up: int = 0  # Tokens that a draft model had skipped, and now reads in an eager pass.
    longest: int | None = None  # The longest draft that it verifies. None if no request decodes.


class Timing(NamedTuple):
    """A step that was timed at start-up."""

    work: Work
    seconds: float


class StepModel(Protocol):
    """A back end's account of how it runs steps."""

    method_k: int  # The most tokens that the method itself drafts.
    can_skip_forward: bool  # A draft model skips its forward pass while no draft is wanted.
    saves_draft_steps: bool  # A step with lookup drafts may ask fewer tokens of the method.
    keeps_even: bool  # All requests of a batch should have the same draft length.
    rows_are_expensive: bool  # Each verified row adds to a step's time, as on a CPU.
    trims_missing_rows: bool  # The workers cut the rows of missing and of unlikely draft tokens.
    has_a_drafter: bool  # The method has weights.
    stops_when_unsure: bool  # The drafter makes no draft step whose tokens would be unlikely.

    def shape(self, requests: int, longest: int, total: int, next_k: int, prefills: bool) -> Shape:
        """Returns the shape of a step that verifies `total` draft tokens, at most `longest` for
        one request, and then drafts `next_k` for each."""

    def favours_even(self, requests: int, k: int) -> bool:
        """Tells whether a request with a shorter draft than the others would save nothing."""
