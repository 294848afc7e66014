"""One request's counts of draft tokens, which the scheduler keeps and the front end finishes."""

from dataclasses import astuple, dataclass
from typing import NamedTuple

from vllm.v1.metrics.stats import RequestSpecDecodeMetrics


class PredictionCounts(NamedTuple):
    """The accepted and rejected tokens of a request's prediction. The last step is also kept apart,
    because the front end may yet cut it at a stop string."""

    accepted: int = 0
    rejected: int = 0
    last_accepted: int = 0
    last_judged: int = 0
    last_was_predicted: int = 0  # It is 0 if that step's draft tokens had another source.

    def after_step(self, accepted: int, judged: int, was_predicted: bool) -> "PredictionCounts":
        return PredictionCounts(
            accepted=self.accepted + accepted * was_predicted,
            rejected=self.rejected + (judged - accepted) * was_predicted,
            last_accepted=accepted,
            last_judged=judged,
            last_was_predicted=int(was_predicted),
        )


@dataclass
class PredictionMetrics(RequestSpecDecodeMetrics):
    accepted_prediction_tokens: int = 0
    rejected_prediction_tokens: int = 0


def recount_last_step(
    metrics: RequestSpecDecodeMetrics,
    was_accepted: int,
    was_judged: int,
    accepted: int,
    judged: int,
) -> None:
    """Corrects the step that was last added to a request's own figures."""
    metrics.histogram[was_accepted] -= 1
    metrics.histogram[accepted] += 1
    metrics.num_verified_tokens += judged - was_judged
    metrics.num_draft_tokens = metrics.num_verified_tokens
    if metrics.per_step_accepted:
        metrics.per_step_accepted[-1] = accepted
        metrics.per_step_drafted[-1] = metrics.per_step_verified[-1] = judged


def finish(metrics: RequestSpecDecodeMetrics, sent: list[int], dropped: int) -> PredictionMetrics:
    """Returns a request's final metrics, given the `PredictionCounts` that the scheduler `sent`.

    `dropped` tokens of the last step came after a stop string. As at any other end of a reply, the
    draft tokens past it count as neither accepted nor rejected.
    """
    counts = PredictionCounts(*sent)
    accepted, rejected = counts.accepted, counts.rejected
    if dropped:
        kept = counts.last_accepted - dropped
        recount_last_step(metrics, counts.last_accepted, counts.last_judged, kept, kept)
        if counts.last_was_predicted:
            accepted -= dropped
            rejected -= counts.last_judged - counts.last_accepted
    return PredictionMetrics(*astuple(metrics), accepted, rejected)
