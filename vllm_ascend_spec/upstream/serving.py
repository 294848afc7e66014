"""Reaches into the server's path from a request to the engine."""

import functools
from collections.abc import Awaitable, Callable
from typing import Any


@functools.cache
def check_sampling_params(check: Callable[[Any], None]) -> None:
    """`Platform.validate_request` is not a guest's to override. It also runs once a stream has been
    answered with HTTP 200, and before the model's own stop tokens are added."""
    from vllm import SamplingParams

    make, complete = SamplingParams.from_optional, SamplingParams.update_from_generation_config

    @functools.wraps(make)
    def from_optional(*args: Any, **kwargs: Any) -> Any:
        check(params := make(*args, **kwargs))
        return params

    @functools.wraps(complete)
    def update_from_generation_config(self: Any, *args: Any, **kwargs: Any) -> None:
        complete(self, *args, **kwargs)
        check(self)

    SamplingParams.from_optional = staticmethod(from_optional)
    SamplingParams.update_from_generation_config = update_from_generation_config


@functools.cache
def check_streamed_input(check: Callable[[Any], None]) -> None:
    """No hook is told that a request's input is a stream. `check` gets the `ModelConfig`."""
    from vllm.v1.engine.async_llm import AsyncLLM

    original = AsyncLLM._validate_resumable_request

    @functools.wraps(original)
    def validate(self: Any) -> None:
        original(self)
        check(self.model_config)

    AsyncLLM._validate_resumable_request = validate


@functools.cache
def check_media(check: Callable[[Any], None]) -> None:
    """A chat with an image ends here, before any hook, with "is not a multimodal model". That
    misleads where the checkpoint is one. `check` gets the `ModelConfig`."""
    from vllm.multimodal.registry import MultiModalRegistry

    original = MultiModalRegistry.create_processor

    @functools.wraps(original)
    def create_processor(self: Any, model_config: Any, **kwargs: Any) -> Any:
        check(model_config)
        return original(self, model_config, **kwargs)

    MultiModalRegistry.create_processor = create_processor


@functools.cache
def check_sleep(check: Callable[[], None]) -> None:
    """The engine pauses, and drops its requests, before a worker is asked to release its memory. If
    the worker cannot, the engine stays paused. `check` runs before any call that would ask."""
    from vllm.v1.engine.async_llm import AsyncLLM
    from vllm.v1.engine.llm_engine import LLMEngine

    def guard(engine: Any) -> None:
        sleep, release = engine.sleep, engine.release_kv_cache_memory

        @functools.wraps(sleep)
        def checked_sleep(self: Any, level: int = 1, *args: Any, **kwargs: Any) -> Any:
            if level:  # level 0 only pauses
                check()
            return sleep(self, level, *args, **kwargs)

        @functools.wraps(release)
        def checked_release(self: Any, *args: Any, **kwargs: Any) -> Any:
            check()
            return release(self, *args, **kwargs)

        engine.sleep, engine.release_kv_cache_memory = checked_sleep, checked_release

    guard(AsyncLLM)
    guard(LLMEngine)


def add_engine_method(method: Callable[..., Any]) -> None:
    """A route can call the engine's methods by name, but none of them leads to the scheduler."""
    from vllm.v1.engine.core import EngineCore

    setattr(EngineCore, method.__name__, method)


@functools.cache
def end_open_requests_at_shutdown() -> None:
    """On SIGTERM vLLM ends the engine and tells no open request, and then waits for them all."""
    from vllm.v1.engine.async_llm import AsyncLLM
    from vllm.v1.engine.exceptions import EngineDeadError

    original = AsyncLLM.shutdown

    @functools.wraps(original)
    def shutdown(self: Any, *args: Any, **kwargs: Any) -> None:
        original(self, *args, **kwargs)
        handler = getattr(self, "output_handler", None)
        if handler is not None and not (loop := handler.get_loop()).is_closed():
            loop.call_soon_threadsafe(self.output_processor.propagate_error, EngineDeadError())

    AsyncLLM.shutdown = shutdown


@functools.cache
def exit_with_the_engine() -> None:
    """When its engine dies, vLLM's server shuts down as if it had been asked to, with status 0. A
    supervisor that restarts only on failure would leave it down."""
    from vllm.entrypoints.launchers.api_server import entry

    original = entry.serve_http

    @functools.wraps(original)
    async def serve_http(app: Any, *args: Any, **kwargs: Any) -> Awaitable[None]:
        engine, was_asked_to_stop = app.state.engine_client, False
        shutdown = engine.shutdown

        def shutdown_on_a_signal(*args: Any, **kwargs: Any) -> None:
            nonlocal was_asked_to_stop
            was_asked_to_stop = True
            shutdown(*args, **kwargs)

        engine.shutdown = shutdown_on_a_signal  # while the server runs, nothing else calls it
        closing = await original(app, *args, **kwargs)
        has_died = engine.errored and not was_asked_to_stop

        async def close() -> None:
            await closing
            if has_died:
                raise engine.dead_error

        return close()

    entry.serve_http = serve_http
