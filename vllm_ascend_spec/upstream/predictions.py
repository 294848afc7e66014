"""Carries a predicted output from a request to the engine, and its counts back."""

import functools
from collections.abc import AsyncIterator, Callable, Iterable
from dataclasses import astuple, replace
from typing import Any

Usage = Callable[[Iterable[Any]], dict[str, int]]


@functools.cache
def after_processing_inputs(edit: Callable[[Any, Any], None]) -> None:
    """No hook has both the tokenizer and vLLM's own copy of a request's sampling parameters."""
    from vllm.v1.engine.input_processor import InputProcessor

    original = InputProcessor.process_inputs

    @functools.wraps(original)
    def process_inputs(self: Any, *args: Any, **kwargs: Any) -> Any:
        request = original(self, *args, **kwargs)
        edit(self, request.sampling_params)
        return request

    InputProcessor.process_inputs = process_inputs


def with_prediction_counts(metrics: Any, accepted: int, rejected: int) -> Any:
    """An engine's output has no field for a plugin, so these ride at the end of a histogram."""
    return replace(metrics, histogram=[*metrics.histogram, accepted, rejected])


@functools.cache
def receive_prediction_counts(kind: Callable[..., Any]) -> None:
    """Takes them off again, into the last two fields of `kind`."""
    from vllm.v1.engine.output_processor import RequestState

    original = RequestState._new_completion_output

    @functools.wraps(original)
    def _new_completion_output(self: Any, *args: Any, **kwargs: Any) -> Any:
        output = original(self, *args, **kwargs)
        metrics = output.spec_decode_metrics
        if metrics and (counts := metrics.histogram[metrics.num_spec_tokens + 1 :]):
            own = replace(metrics, histogram=metrics.histogram[: -len(counts)])
            output.spec_decode_metrics = kind(*astuple(own), *counts)
        return output

    RequestState._new_completion_output = _new_completion_output


@functools.cache
def around_predicted_chats(read: Callable[[Any, Any], None], usage_of: Usage) -> None:
    """vLLM's chat route drops the field `prediction`, and has no hook on a reply's usage.

    `read(input_processor, request)` runs in a thread. `usage_of` takes the choices' metrics.
    """
    from vllm.entrypoints.openai.chat_completion.serving import OpenAIServingChat
    from vllm.entrypoints.serve.engine.protocol import CompletionTokenUsageInfo
    from vllm.utils.async_utils import make_async

    chat = OpenAIServingChat
    create, whole = chat.create_chat_completion, chat.chat_completion_full_generator
    streamed = chat.chat_completion_stream_generator_raw

    def is_predicted(request: Any) -> bool:
        return getattr(request, "prediction", None) is not None

    async def noting(results: AsyncIterator[Any], metrics: dict[int, Any]) -> AsyncIterator[Any]:
        async for result in results:
            metrics |= {o.index: o.spec_decode_metrics for o in result.outputs if o.finished()}
            yield result

    def with_usage(reply: Any, metrics: dict[int, Any]) -> Any:
        if usage := getattr(reply, "usage", None):
            details = dict(usage.completion_tokens_details or ()) | usage_of(metrics.values())
            usage.completion_tokens_details = CompletionTokenUsageInfo(**details)
        return reply

    @functools.wraps(create)
    async def create_chat_completion(self: Any, request: Any, *args: Any, **kwargs: Any) -> Any:
        if is_predicted(request):
            await make_async(read, self.renderer._executor)(self.input_processor, request)
        return await create(self, request, *args, **kwargs)

    @functools.wraps(whole)
    async def full_generator(
        self: Any, request: Any, results: Any, *args: Any, **kwargs: Any
    ) -> Any:
        if not is_predicted(request):
            return await whole(self, request, results, *args, **kwargs)
        metrics: dict[int, Any] = {}
        reply = await whole(self, request, noting(results, metrics), *args, **kwargs)
        return with_usage(reply, metrics)

    @functools.wraps(streamed)
    def stream_generator(self: Any, request: Any, results: Any, *args: Any, **kwargs: Any) -> Any:
        if not is_predicted(request):
            return streamed(self, request, results, *args, **kwargs)
        metrics: dict[int, Any] = {}
        chunks = streamed(self, request, noting(results, metrics), *args, **kwargs)
        # Only the last chunk, which has no choices, knows the counts.
        return (
            chunk if getattr(chunk, "choices", None) else with_usage(chunk, metrics)
            async for chunk in chunks
        )

    chat.create_chat_completion = create_chat_completion
    chat.chat_completion_full_generator = full_generator
    chat.chat_completion_stream_generator_raw = stream_generator
