"""Starts the benchmarks' engines, and keeps them for the tables that follow."""

import os
import signal
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from operator import methodcaller
from typing import Any

import psutil

from benchmarks.setups import Setup
from tests.support import forking
from vllm_ascend_spec.speculation.settings.sources import VARIABLES
from vllm_ascend_spec.tools.engine_process import EngineProcess

# Engines with these variables share one fork server, which has imported all that a start needs.
QUIET = {
    "VLLM_LOGGING_LEVEL": "ERROR",
    "TQDM_DISABLE": "1",
    "PYTHONWARNINGS": "ignore:resource_tracker",
}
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

    for name in VARIABLES:  # They turn speculation on, which would spoil plain decoding.
        os.environ.pop(name, None)
    return TableBench()


class PausedEngine(EngineProcess):
    """Holds a `TableBench`, whose methods can be called on this object.

    It is stopped between calls, as its idle threads would slow the other engines.
    """

    def __init__(self, setup: Setup) -> None:
        super().__init__(partial(forking.fork, **QUIET))
        try:
            self.hold(_new_bench)
            flags = [*_FLAGS, "--enable-lora"] if setup.adapter else _FLAGS
            self.start(setup.model, flags, MOST_REQUESTS, setup.spec, False)
            if setup.adapter:
                self.use_adapter(setup.adapter)
            self.release_kv_cache()
        except BaseException:
            self.close()
            raise

    def __getattr__(self, method: str) -> Callable[..., Any]:
        def resumed(*args: Any) -> Any:
            self._signal(signal.SIGCONT)
            result = self.run(methodcaller(method, *args))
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
                self.start(name)
        return {name: self._running[name] for name in names}

    def close(self, *names: str) -> None:
        """Ends the engines with these names, or all."""
        for name in names or list(self._running):
            if (engine := self._running.pop(name, None)) is not None:
                engine.close()

    def start(self, name: str, **settings: Any) -> PausedEngine:
        """Starts the named engine, with these speculative settings beside its own."""
        if len(self._running) == _MOST_ENGINES:
            self.close(next(iter(self._running)))
        began = time.monotonic()
        setup = self._setup_of(name)
        setup = setup._replace(spec=setup.spec and setup.spec | settings)
        engine = self._running[name] = PausedEngine(setup)
        # A process's first request pays for imports and for memory that is touched the first time.
        engine.replies([[1, 2, 3]], [{"max_tokens": 2}])
        self._log(f"started {name} in {time.monotonic() - began:.0f} s")
        return engine
