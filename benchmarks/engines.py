"""The benchmarks' engines, timed by the same code as `vllm-ascend-spec bench`."""

import signal
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import psutil

from vllm_ascend_spec.tools.bench import noise, turns
from vllm_ascend_spec.tools.bench.records import Load, Timing
from vllm_ascend_spec.tools.engine_process import Engine

_FLAGS = ["--dtype=bfloat16", "--no-enable-prefix-caching", "--max-model-len=1024"]
_FLAGS += ["--max-num-batched-tokens=2048", "--num-gpu-blocks-override=40"]
_MAX_REQUESTS = 32


class _Paused(Engine):
    """Stopped between calls, or its idle threads would slow the others by some percent."""

    def __getattr__(self, method: str) -> Callable[..., Any]:
        call = super().__getattr__(method)

        def resumed(*args: Any) -> Any:
            self._send(signal.SIGCONT)
            result = call(*args)
            self._send(signal.SIGSTOP)
            return result

        return resumed

    def _send(self, number: int) -> None:
        with suppress(psutil.NoSuchProcess):  # a call then says what ended it
            psutil.Process(self._process.pid).send_signal(number)


@contextmanager
def start(
    model: str | dict[str, str], specs: dict[str, Any], *flags: str
) -> Iterator[dict[str, Engine]]:
    """One model for all, or one for each name."""
    with ExitStack() as stack:
        engines = {name: stack.enter_context(_Paused()) for name in specs}
        for name, engine in engines.items():
            own = model if isinstance(model, str) else model[name]
            engine.start(own, [*_FLAGS, *flags], _MAX_REQUESTS, specs[name], False)
        yield engines


def run(
    engines: dict[str, Engine], prompts: list[list[int]], at_once: int = 1, **sampling: Any
) -> dict[str, Timing]:
    """Decodes every prompt greedily, to its end."""
    load = Load(prompts, {"temperature": 0, **sampling}, at_once, steady=False)
    timings = turns.one_round([(engine, [None]) for engine in engines.values()], load)
    return {name: timing for name, (timing,) in zip(engines, timings, strict=True)}


def speed(timings: list[Timing]) -> float:
    return sum(t.tokens for t in timings) / sum(t.seconds for t in timings)


def ratio(timings: list[Timing], plain: list[Timing]) -> str:
    """Times plain decoding's speed, and the spread."""
    found = noise.speedup(list(zip(timings, plain, strict=True)))
    return "{:.2f} ({:.2f} to {:.2f})".format(*found)
