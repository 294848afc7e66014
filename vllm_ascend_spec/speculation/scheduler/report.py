"""What speculation is achieving, as the scheduler counts it for the metrics."""

from collections import defaultdict
from enum import StrEnum

from vllm_ascend_spec.logs import logger
from vllm_ascend_spec.speculation.protocol import Origin, Source, StepReport

SCALE = 1000  # gauges travel as integers
MICROSECONDS = 10**6  # and so do seconds
BY_SOURCE = {source: (f"drafts {source}", f"accepted {source}") for source in Source}
_FRUITLESS_STEPS = 200
_SPEED_MEMORY = 0.99


class Reason(StrEnum):
    """Why a request went through a decode step with no drafts."""

    OPTED_OUT = "opted_out"
    STEERED = "steered"
    DRAFTER_CONTEXT = "drafter_context"
    NOT_WORTHWHILE = "not_worthwhile"
    NO_MATCH = "no_match"


class Report:
    def __init__(self, method: str) -> None:
        self._method = method
        self._counts: dict[str, int] = defaultdict(int)
        self._fruitless_steps = 0
        self._warned = False
        self._plain_seconds = self._seconds = 0.0
        self.draft_length = 0.0

    def count_step(self, requests: int, tokens: int, undrafted: list[Reason]) -> None:
        """Of the requests that decoded in one step. Each that had no drafts gives its reason."""
        counts, willing = self._counts, requests
        counts["steps"] += requests
        counts["tokens"] += tokens
        for reason in set(undrafted):
            counts[reason] += (count := undrafted.count(reason))
            willing -= count * (reason in (Reason.OPTED_OUT, Reason.STEERED))
        self._fruitless_steps = 0 if tokens > requests else self._fruitless_steps + willing
        if self._fruitless_steps >= _FRUITLESS_STEPS and not self._warned:
            self._warned = True
            logger.warning(
                "Speculation (%s) is on, but no draft was accepted in the last %d decode steps "
                "(the last: %s). Check that the drafter suits the model and the work: "
                "`vllm-ascend-spec bench` compares methods on your prompts.",
                *(self._method, _FRUITLESS_STEPS),
                undrafted[-1] if undrafted else "drafts rejected",
            )

    def count_drafts(self, origin: Origin, judged: int, accepted: int) -> None:
        """Of one request's step."""
        counts, (source, _, own) = self._counts, origin
        if own:
            self.count_drafts(Origin(), min(judged, own), min(accepted, own))
            judged, accepted = max(judged - own, 0), max(accepted - own, 0)
        drafts, kept = BY_SOURCE[source]
        counts[drafts] += judged
        counts[kept] += accepted

    def count_faults(self, step: StepReport) -> None:
        if step.unusable_rows:
            self._counts["unusable"] += step.unusable_rows
            logger.warning_once("The model gave a row of logits with no finite maximum.")
        if step.dropped_tokens:
            self._counts["dropped"] += step.dropped_tokens
            logger.warning_once(
                "The method %s drafted a token that is not in the vocabulary. Such a draft is "
                "dropped, with those after it.",
                self._method,
            )

    def time_step(self, seconds: float, plain_seconds: float) -> None:
        """`plain_seconds` is what plain decoding would have needed for the same tokens."""
        self._seconds = self._seconds * _SPEED_MEMORY + seconds
        self._plain_seconds = self._plain_seconds * _SPEED_MEMORY + plain_seconds
        self._counts["seconds"] += round(MICROSECONDS * seconds)
        self._counts["plain seconds"] += round(MICROSECONDS * plain_seconds)

    def drain(self) -> dict[str, int]:
        """The counts since the last call, and the gauges."""
        counts, self._counts = self._counts, defaultdict(int)
        gauges = {"draft_length": round(SCALE * self.draft_length)}
        if self._seconds:
            gauges["speedup"] = round(SCALE * self._plain_seconds / self._seconds)
        return {str(name): count for name, count in counts.items()} | gauges
