"""Patches the server's path from a request to the engine, and its shutdown."""

import functools
from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from fastapi import FastAPI
    from vllm import SamplingParams
    from vllm.config import ModelConfig


@functools.cache
def check_sampling_params(check: Callable[["SamplingParams"], None]) -> None:
    """Runs `check` on a request's sampling parameters, and again once the model's are merged in.

    A guest cannot override `Platform.validate_request`. That hook also runs after a stream has been
    answered with HTTP 200, and before the model's own stop tokens are added.
    """
    from vllm import SamplingParams

    make = SamplingParams.from_optional
    complete = SamplingParams.update_from_generation_config

    @functools.wraps(make)
    def from_optional(*args: Any, **kwargs: Any) -> SamplingParams:
        params = make(*args, **kwargs)
        check(params)
        return params

    @functools.wraps(complete)
    def update_from_generation_config(self: SamplingParams, *args: Any, **kwargs: Any) -> None:
        complete(self, *args, **kwargs)
        check(self)

    SamplingParams.from_optional = staticmethod(from_optional)
    SamplingParams.update_from_generation_config = update_from_generation_config


@functools.cache
def check_streamed_input(check: Callable[["ModelConfig"], None]) -> None:
    """Runs `check(model_config)` for each request whose input is a stream.

    No hook is told that a request's input is a stream.
    """
    from vllm.v1.engine.async_llm import AsyncLLM

    original = AsyncLLM._validate_resumable_request

    @functools.wraps(original)
    def validate(self: AsyncLLM) -> None:
        original(self)
        check(self.model_config)

    AsyncLLM._validate_resumable_request = validate


@functools.cache
def check_media(check: Callable[["ModelConfig"], None]) -> None:
    """Runs `check(model_config)` before vLLM builds a multimodal processor.

    A chat with an image fails there, before any hook, with "is not a multimodal model". That
    misleads if the checkpoint is one.
    """
    from vllm.multimodal.registry import MultiModalRegistry

    original = MultiModalRegistry.create_processor

    @functools.wraps(original)
    def create_processor(
        self: MultiModalRegistry, model_config: "ModelConfig", **kwargs: Any
    ) -> Any:
        check(model_config)
        return original(self, model_config, **kwargs)

    MultiModalRegistry.create_processor = create_processor


@functools.cache
def check_sleep(check: Callable[["ModelConfig"], None]) -> None:
    """Runs `check(model_config)` before any call that would release the workers' memory.

    A worker's own refusal comes too late: the engine has paused and dropped its requests by then,
    and it stays paused.
    """
    from vllm.v1.engine.async_llm import AsyncLLM
    from vllm.v1.engine.llm_engine import LLMEngine

    def guard(engine: Any) -> None:
        sleep, release = engine.sleep, engine.release_kv_cache_memory

        @functools.wraps(sleep)
        def checked_sleep(self: Any, level: int = 1, *args: Any, **kwargs: Any) -> Any:
            if level:  # Level 0 only pauses.
                check(self.model_config)
            return sleep(self, level, *args, **kwargs)

        @functools.wraps(release)
        def checked_release(self: Any, *args: Any, **kwargs: Any) -> Any:
            check(self.model_config)
            return release(self, *args, **kwargs)

        engine.sleep, engine.release_kv_cache_memory = checked_sleep, checked_release

    guard(AsyncLLM)
    guard(LLMEngine)


def add_engine_method(method: Callable[..., Any]) -> None:
    """Adds a method to `EngineCore`, under the function's own name.

    A route can call the engine's methods by name, but none of them leads to the scheduler.
    """
    from vllm.v1.engine.core import EngineCore

    setattr(EngineCore, method.__name__, method)


@functools.cache
def end_open_requests_at_shutdown() -> None:
    """Fails every open request with `EngineDeadError` when the engine is shut down.

    On SIGTERM, vLLM ends the engine, tells no open request, and then waits for them all.
    """
    from vllm.v1.engine.async_llm import AsyncLLM
    from vllm.v1.engine.exceptions import EngineDeadError

    original = AsyncLLM.shutdown

    @functools.wraps(original)
    def shutdown(self: AsyncLLM, *args: Any, **kwargs: Any) -> None:
        original(self, *args, **kwargs)
        handler = getattr(self, "output_handler", None)
        if handler is not None and not (loop := handler.get_loop()).is_closed():
            loop.call_soon_threadsafe(self.output_processor.propagate_error, EngineDeadError())

    AsyncLLM.shutdown = shutdown


@functools.cache
def exit_with_the_engine() -> None:
    """Makes the server exit with an error if its engine has died.

    vLLM shuts down as if it had been asked to, with status 0. A supervisor that restarts only on
    failure would leave the server down.
    """
    from vllm.entrypoints.launchers.api_server import entry

    original = entry.serve_http

    @functools.wraps(original)
    async def serve_http(app: "FastAPI", *args: Any, **kwargs: Any) -> Awaitable[None]:
        engine = app.state.engine_client
        was_asked_to_stop = False
        shutdown = engine.shutdown

        def shutdown_on_a_signal(*args: Any, **kwargs: Any) -> None:
            nonlocal was_asked_to_stop
            was_asked_to_stop = True
            shutdown(*args, **kwargs)

        # While the server runs, only a signal leads to this call.
        engine.shutdown = shutdown_on_a_signal
        closing = await original(app, *args, **kwargs)
        has_died = engine.errored and not was_asked_to_stop

        async def close() -> None:
            await closing
            if has_died:
                raise engine.dead_error

        return close()

    entry.serve_http = serve_http
