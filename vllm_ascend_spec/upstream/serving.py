"""Reaches into the server's path from a request to the engine."""

import functools
from collections.abc import Callable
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
