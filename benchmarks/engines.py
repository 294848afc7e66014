"""Starts and times the benchmarks' engines, with the same code as `vllm-ascend-spec bench`."""

import signal
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import psutil

from vllm_ascend_spec.tools.bench import noise, turns
from vllm_ascend_spec.tools.bench.engine import BenchEngine
from vllm_ascend_spec.tools.bench.records import Load, Timing

_FLAGS = ["--dtype=bfloat16", "--no-enable-prefix-caching", "--max-model-len=1024"]
_FLAGS += ["--max-num-batched-tokens=2048", "--num-gpu-blocks-override=40"]
_MAX_REQUESTS = 32


class _PausedEngine(BenchEngine):
    """An engine that is stopped between calls, as its idle threads slow others by some percent."""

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


@contextmanager
def start(
    model: str | dict[str, str], specs: dict[str, Any], *flags: str
) -> Iterator[dict[str, BenchEngine]]:
    """Starts an engine for each named speculative config. `model` may also be given by name."""
    with ExitStack() as stack:
        engines = {name: stack.enter_context(_PausedEngine()) for name in specs}
        for name, engine in engines.items():
            own = model if isinstance(model, str) else model[name]
            engine.start(own, [*_FLAGS, *flags], _MAX_REQUESTS, specs[name], False)
        yield engines


def run(
    engines: dict[str, BenchEngine],
    prompts: list[list[int]],
    concurrency: int = 1,
    **sampling: Any,
) -> dict[str, Timing]:
    """Decodes every prompt to its end on each engine, greedily unless `sampling` says otherwise."""
    load = Load(prompts, {"temperature": 0, **sampling}, concurrency, steady=False)
    timings = turns.one_round([(engine, [None]) for engine in engines.values()], load)
    return {name: timing for name, (timing,) in zip(engines, timings, strict=True)}


def speed(timings: list[Timing]) -> float:
    """Returns tokens a second over all the rounds."""
    return sum(t.tokens for t in timings) / sum(t.seconds for t in timings)


def ratio(timings: list[Timing], plain: list[Timing]) -> str:
    """Returns the speed-up over `plain` and its confidence interval, as a table cell."""
    found = noise.speedup(list(zip(timings, plain, strict=True)))
    return "{:.2f} ({:.2f} to {:.2f})".format(*found)
