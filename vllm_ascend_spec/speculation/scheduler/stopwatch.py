"""Works out how long each step took, from the times at which steps start and outputs arrive."""

from collections import deque

from vllm.config import VllmConfig


class Stopwatch:
    def __init__(self, config: VllmConfig) -> None:
        on_cpu = config.device_config.device_type == "cpu"
        self.steps_overlap = not on_cpu  # `StepCosts` explains this.
        # An executor in this process runs a CPU step to its end as soon as it is scheduled.
        self.is_inline = on_cpu and config.parallel_config.distributed_executor_backend == "uni"
        self._seconds: deque[float] = deque()  # Of each step in flight, as far as it has run.
        self._untimed = 0  # The time of so many of the oldest has stopped.
        self._began = 0.0

    def start(self, now: float, decodes: bool) -> None:
        """Notes that a step has been scheduled."""
        if self.is_inline:
            self._time_the_newest(now)
            self._untimed = len(self._seconds)
        # Before a step that only prefills, with none in flight, the engine may have been idle.
        if self.is_inline or not (self._seconds or decodes):
            self._began = now
        self._seconds.append(0.0)

    def stop(self, now: float) -> float:
        """Notes that the oldest step's output has arrived. Returns its seconds, or 0 if unknown."""
        if self.is_inline:
            self._time_the_newest(now)
        else:
            self._seconds[0] = 0.0 if self._untimed else now - self._began
            self._began = now
        self._untimed = max(self._untimed - 1, 0)
        return self._seconds.popleft()

    def _time_the_newest(self, now: float) -> None:
        """An inline step lasts until the next starts, or until its own output if that is sooner."""
        if len(self._seconds) > self._untimed:
            self._seconds[-1] = now - self._began

    def forget(self) -> None:
        """Stops the time of the steps in flight, because the engine has been paused."""
        self._untimed = len(self._seconds)
