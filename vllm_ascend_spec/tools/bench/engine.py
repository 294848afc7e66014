"""The command's side of an engine that is timed. `load.py` has the engine's side."""

import os
from collections.abc import Callable
from operator import methodcaller
from typing import TYPE_CHECKING, Any

from vllm_ascend_spec.tools.engine_process import EngineProcess, launcher

if TYPE_CHECKING:
    from vllm_ascend_spec.tools.bench.load import Bench


def _new_bench() -> "Bench":
    from vllm_ascend_spec.speculation.settings.sources import VARIABLES
    from vllm_ascend_spec.tools.bench.load import Bench

    # These variables turn speculation on, which would spoil the baseline of plain decoding.
    for name in VARIABLES:
        os.environ.pop(name, None)
    return Bench()


class BenchEngine(EngineProcess):
    """A process that holds a `Bench`, whose methods can be called on this object."""

    def __init__(self) -> None:
        super().__init__(launcher(os.environ, preload=["vllm.entrypoints.llm"]))
        self.hold(_new_bench)

    def __getattr__(self, method: str) -> Callable[..., Any]:
        return lambda *args: self.run(methodcaller(method, *args))
