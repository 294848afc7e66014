"""Takes draft tokens out of a step that has been scheduled."""

from collections.abc import Iterable
from copy import copy

from vllm.v1.core.sched.output import SchedulerOutput


def cut_drafts(output: SchedulerOutput, request_ids: Iterable[str], length: int) -> None:
    """Takes these requests' draft tokens past `length` out of a step, with their rows."""
    drafts = output.scheduled_spec_decode_tokens
    for name in request_ids:
        if (surplus := len(drafts[name]) - length) > 0:
            output.num_scheduled_tokens[name] -= surplus
            output.total_num_scheduled_tokens -= surplus
            drafts[name] = drafts[name][:length]
            if not length:
                del drafts[name]


def without_drafts_past(length: int, output: SchedulerOutput) -> SchedulerOutput:
    """Returns a copy of `output` in which no request has more than `length` draft tokens.

    This is for a worker. Its scheduler keeps the original, and counts the rest as rejected.
    """
    cut = copy(output)
    cut.num_scheduled_tokens = dict(output.num_scheduled_tokens)
    cut.scheduled_spec_decode_tokens = dict(output.scheduled_spec_decode_tokens)
    cut_drafts(cut, output.scheduled_spec_decode_tokens, length)
    return cut
