"""Counts what speculation achieves, for the metrics that the front end publishes."""

from collections import defaultdict
from enum import StrEnum

from vllm_ascend_spec.logs import logger
from vllm_ascend_spec.speculation.protocol import StepReport
from vllm_ascend_spec.speculation.tuner.sources import Origin, Source

# A report holds only integers, so gauges and seconds are multiplied by these.
SCALE = 1000
MICROSECONDS = 10**6
# Source -> the keys under which its judged and its accepted tokens are counted.
BY_SOURCE = {source: (f"drafts {source}", f"accepted {source}") for source in Source}
_FRUITLESS_STEPS = 200  # So many steps of requests with no accepted token bring a warning.
_SPEED_MEMORY = 0.99  # The share of its weight that the past keeps in the speedup at each step.


class Reason(StrEnum):
    """Why a request went through a decode step with no draft tokens."""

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
        """Counts the requests that decoded in one step. `undrafted` has a reason for each that had
        no draft tokens."""
        counts = self._counts
        willing = requests  # Those for which nobody has turned speculation off.
        counts["steps"] += requests
        counts["tokens"] += tokens
        for reason in set(undrafted):
            count = undrafted.count(reason)
            counts[reason] += count
            willing -= count * (reason in (Reason.OPTED_OUT, Reason.STEERED))
        self._fruitless_steps = 0 if tokens > requests else self._fruitless_steps + willing
        if self._fruitless_steps >= _FRUITLESS_STEPS and not self._warned:
            self._warned = True
            logger.warning(
                "Speculation (%s) is on, but no draft was accepted in the last %d decode steps "
                "(the last: %s). Check that the drafter suits the model and the work: "
                "`vllm-ascend-spec bench` compares methods on your prompts.",
                self._method,
                _FRUITLESS_STEPS,
                undrafted[-1] if undrafted else "drafts rejected",
            )

    def count_drafts(self, origin: Origin, judged: int, accepted: int) -> None:
        """Counts one request's draft tokens of one step, by their source."""
        counts = self._counts
        source, _, method_tokens, _ = origin
        if method_tokens:  # A lookup continued these, so only the rest are its tokens.
            self.count_drafts(Origin(), min(judged, method_tokens), min(accepted, method_tokens))
            judged, accepted = max(judged - method_tokens, 0), max(accepted - method_tokens, 0)
        judged_key, accepted_key = BY_SOURCE[source]
        counts[judged_key] += judged
        counts[accepted_key] += accepted

    def count_unfollowed_grammar(self) -> None:
        self._counts["unfollowed"] += 1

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
        """Returns the counts since the last call, and the gauges."""
        counts, self._counts = self._counts, defaultdict(int)
        gauges = {"draft_length": round(SCALE * self.draft_length)}
        if self._seconds:
            gauges["speedup"] = round(SCALE * self._plain_seconds / self._seconds)
        return {str(name): count for name, count in counts.items()} | gauges
