"""Works out which step the time between two outputs belongs to."""

from collections import deque

from vllm.config import VllmConfig

from vllm_ascend_spec.speculation.tuner.steps import Work


class Stopwatch:
    def __init__(self, config: VllmConfig) -> None:
        on_cpu = config.device_config.device_type == "cpu"
        self.steps_overlap = not on_cpu  # `StepCosts` explains this.
        # An executor in this process runs a CPU step to its end as soon as it is scheduled.
        self._inline = on_cpu and config.parallel_config.distributed_executor_backend == "uni"
        self._in_flight: deque[Work | None] = deque()
        self._began = 0.0
        self._started_since_output = 0

    def start(self, work: Work, now: float, decodes: bool) -> None:
        """Notes that a step has been scheduled."""
        # Before a step that only prefills, with none in flight, the engine may have been idle.
        if self._inline or not (self._in_flight or decodes):
            self._began = now
        self._in_flight.append(work)
        self._started_since_output += 1

    def stop(self, now: float) -> tuple[Work | None, float]:
        """Notes that an output has arrived. Returns the step that was timed and its seconds. The
        step is None if the time belongs to no single one."""
        work = self._in_flight[-1 if self._inline else 0]
        if self._inline and self._started_since_output != 1:
            work = None
        self._in_flight.popleft()
        seconds = now - self._began
        self._began = now
        self._started_since_output = 0
        return work, seconds

    def forget(self) -> None:
        """Leaves the steps in flight untimed."""
        self._in_flight = deque([None] * len(self._in_flight))
