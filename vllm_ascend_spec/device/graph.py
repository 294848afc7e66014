"""The graph that vLLM's managers capture and replay, on an NPU and on the host alike."""

from contextlib import AbstractContextManager
from typing import Any, ClassVar


class Graph:
    """An ACL graph whose attention calls take the step's host lengths before each replay."""

    runtime: ClassVar[Any]  # a device's subclass names it
    kv_lens: ClassVar[list[int]] = []  # attention's metadata leaves them here, for the next replay

    def __init__(self) -> None:
        self.captured = self.runtime.NPUGraph()

    def capture(self, pool: Any = None, stream: Any = None) -> AbstractContextManager[None]:
        return self.runtime.graph(self.captured, pool, stream, auto_dispatch_capture=True)

    def replay(self) -> None:
        recorder = self.captured.graph_dispatch_mode
        if recorder.graph_dispatch_records:
            # The previous replay may still be reading the lengths. The device waits, not the host.
            recorder.update_stream.wait_stream(self.runtime.current_stream())
            self.captured.update(cpu_update_input=[{"actual_seq_lengths_kv": Graph.kv_lens}])
        self.captured.replay()
