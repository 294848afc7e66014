"""Starts the benchmarks' engines, with the same code as `vllm-ascend-spec bench`, and keeps them
for the tables that follow."""

import signal
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import psutil

from benchmarks.setups import Setup
from vllm_ascend_spec.tools.bench.engine import BenchEngine

MOST_REQUESTS = 32
_MOST_ENGINES = 4  # So many of SmolLM2-1.7B fit in 24 GB.
_FLAGS = [
    "--dtype=bfloat16",
    "--async-scheduling",
    "--no-enable-prefix-caching",
    "--max-model-len=1024",
    "--max-num-batched-tokens=2048",
    # A reply of 128 tokens and its prompt take two blocks, and vLLM keeps one for itself.
    f"--num-gpu-blocks-override={2 * MOST_REQUESTS + 2}",
]


def _new_bench() -> object:
    from benchmarks.engine_side import TableBench

    return TableBench()


class PausedEngine(BenchEngine):
    """Holds a `TableBench`. It is stopped between calls, as its idle threads would slow others."""

    def __init__(self, setup: Setup) -> None:
        super().__init__()
        try:
            self.hold(_new_bench)
            self.start(setup.model, _FLAGS, MOST_REQUESTS, setup.spec, False)
            self.release_kv_cache()
        except BaseException:
            self.close()
            raise

    def __getattr__(self, method: str) -> Callable[..., Any]:
        call = super().__getattr__(method)

        def resumed(*args: Any) -> Any:
            self._signal(signal.SIGCONT)
            result = call(*args)
            self._signal(signal.SIGSTOP)
            return result

        return resumed

    def _signal(self, number: int) -> None:
        with suppress(psutil.NoSuchProcess):  # the next call reports that the process died
            psutil.Process(self.pid).send_signal(number)


class Pool:
    """The running engines, by name. The one that has been idle longest makes room for a new one."""

    def __init__(self, setup_of: Callable[[str], Setup], log: Callable[[str], None]) -> None:
        self._setup_of = setup_of
        self._log = log
        self._running: dict[str, PausedEngine] = {}  # in the order of their last use

    def get(self, *names: str) -> dict[str, PausedEngine]:
        for name in names:
            if name in self._running:
                self._running[name] = self._running.pop(name)
                self._running[name].release_kv_cache()
        for name in names:
            if name not in self._running:
                self._start(name)
        return {name: self._running[name] for name in names}

    def close(self, *names: str) -> None:
        """Ends the engines with these names, or all."""
        for name in names or list(self._running):
            if (engine := self._running.pop(name, None)) is not None:
                engine.close()

    def _start(self, name: str) -> None:
        if len(self._running) == _MOST_ENGINES:
            self.close(next(iter(self._running)))
        began = time.monotonic()
        self._running[name] = PausedEngine(self._setup_of(name))
        # A process's first request pays for imports and for memory that is touched the first time.
        self._running[name].replies([[1, 2, 3]], [{"max_tokens": 2}])
        self._log(f"started {name} in {time.monotonic() - began:.0f} s")
