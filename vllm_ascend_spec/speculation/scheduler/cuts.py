"""Takes draft tokens out of a step that has been scheduled."""

from collections.abc import Iterable, Mapping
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


def with_draft_lengths(lengths: Mapping[str, int], output: SchedulerOutput) -> SchedulerOutput:
    """Returns a copy of `output` in which these requests have at most so many draft tokens.

    This is for a worker. Its scheduler keeps the original, and counts the rest as rejected.
    """
    cut = copy(output)
    cut.num_scheduled_tokens = dict(output.num_scheduled_tokens)
    cut.scheduled_spec_decode_tokens = dict(output.scheduled_spec_decode_tokens)
    for name, length in lengths.items():
        cut_drafts(cut, [name], length)
    return cut


def without_drafts_past(length: int, output: SchedulerOutput) -> SchedulerOutput:
    """Like `with_draft_lengths`, with one length for all requests."""
    return with_draft_lengths(dict.fromkeys(output.scheduled_spec_decode_tokens, length), output)
