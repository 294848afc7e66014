"""Streams and events for the host. Work is done at once, so they only keep track of its order."""

from collections import Counter
from typing import Any

from vllm_ascend_spec.ascend.runtime.emulator import audit

Work = tuple["Stream", int]  # a replay or an update: its stream, and its number there


def nothing(*args: Any, **kwargs: Any) -> None:
    pass


def wait(*args: Any, **kwargs: Any) -> None:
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
        self._behind: Counter[Stream] = Counter()

    def wait_stream(self, stream: "Stream") -> None:
        self._behind[stream] = stream._behind[stream]

    def record_event(self) -> Event:
        return Event()

    def add_work(self) -> Work:
        self._behind[self] += 1
        return self, self._behind[self]

    def is_behind(self, work: Work | None) -> bool:
        return work is None or self._behind[work[0]] >= work[1]


MAIN_STREAM = Stream()
