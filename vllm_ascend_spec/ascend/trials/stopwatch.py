"""Times work on the device."""

from collections.abc import Callable, Sequence
from time import perf_counter as clock
from typing import Any

from vllm_ascend_spec.ascend import runtime

Work = Callable[[], Any]


def in_turn(calls: Sequence[Work], in_graph: bool) -> Work:
    """Returns a function that makes all these calls.

    In a graph, as in a decode step, the time is the device's. Launched one by one, short calls
    would take only the host's time.
    """

    def run_all() -> None:
        for call in calls:
            call()

    if not in_graph:
        return run_all
    graph = runtime.current().graph_class()
    with graph.capture():
        run_all()

    def replay(owners: Sequence[Work] = calls) -> None:
        """`owners` keep the memory alive that the graph reads."""
        graph.replay()

    return replay


def seconds(work: Work) -> float:
    """Returns the time from the work's first launch until the device has finished it."""
    stream = runtime.current().runtime.current_stream()
    stream.synchronize()
    began = clock()
    work()
    stream.synchronize()
    return clock() - began
