"""Streams and events for the CPU back end.

All work runs at once, so a stream only tracks the order that an NPU would guarantee. That is enough
to find a graph replay that would race with an update.
"""

from collections import Counter
from typing import Any

from vllm_ascend_spec.ascend.runtime.emulator import audit

Work = tuple["Stream", int]  # a replay or an update: its stream, and its sequence number there


def nothing(*args: Any, **kwargs: Any) -> None:
    pass


def wait(*args: Any, **kwargs: Any) -> None:
    """Tells the audit that the host would wait for an NPU here."""
    audit.note_wait("synchronize")


class Event:
    __init__ = record = wait = nothing

    def synchronize(self) -> None:
        wait()

    def query(self) -> bool:
        return True


class Stream:
    wait_event = nothing
    synchronize = wait

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        # For each stream, the number of its last work that this stream is ordered after.
        self._ordered_after: Counter[Stream] = Counter()

    def wait_stream(self, stream: "Stream") -> None:
        self._ordered_after[stream] = stream._ordered_after[stream]

    def record_event(self) -> Event:
        return Event()

    def add_work(self) -> Work:
        self._ordered_after[self] += 1
        return self, self._ordered_after[self]

    def is_ordered_after(self, work: Work | None) -> bool:
        """Whether an NPU would finish `work` before whatever this stream is given next."""
        if work is None:
            return True
        stream, number = work
        return self._ordered_after[stream] >= number


MAIN_STREAM = Stream()
