"""Which time belongs to which step."""

from types import SimpleNamespace

import pytest

from vllm_ascend_spec.speculation.scheduler.stopwatch import Stopwatch


def times(device, events):
    """Takes events such as "start 0, stop 3", and returns the seconds of each step."""
    stopwatch = Stopwatch(
        SimpleNamespace(
            device_config=SimpleNamespace(device_type=device),
            parallel_config=SimpleNamespace(distributed_executor_backend="uni"),
        )
    )
    found = []
    for event, *now in map(str.split, events.split(", ")):
        if event == "start":
            stopwatch.start(int(*now), decodes=True)
        elif event == "stop":
            found.append(stopwatch.stop(int(*now)))
        else:
            stopwatch.forget()
    return found


@pytest.mark.parametrize(
    "device, events, seconds",
    [
        ("cpu", "start 0, stop 3, start 4, stop 9", [3, 5]),
        ("cpu", "start 0, start 3, stop 8, start 8, stop 15, stop 15", [3, 5, 7]),
        # Under a grammar, a step samples and drafts after the output of the one before.
        ("cpu", "start 0, start 3, stop 6, start 8, stop 11, stop 13", [3, 5, 5]),
        ("cpu", "start 0, start 3, stop 8, pause, start 100, stop 107, stop 107", [3, 5, 7]),
        ("cpu", "start 0, pause, start 100, stop 105, stop 105", [0, 5]),
        ("npu", "start 0, start 1, stop 3, start 4, stop 8, stop 15", [3, 5, 7]),
        ("npu", "start 0, start 1, stop 3, pause, start 99, stop 100, stop 107", [3, 0, 7]),
    ],
)
def test_each_step_gets_its_own_time_and_none_of_a_pause(device, events, seconds):
    assert times(device, events) == seconds
