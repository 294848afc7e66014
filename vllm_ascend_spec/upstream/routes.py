"""Adds predicted outputs to the HTTP routes that generate text. None of vLLM's has them."""

import functools
import json
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from typing import Annotated, Any

from pydantic import BeforeValidator
from pydantic.fields import FieldInfo

# `read(input_processor, prediction, is_in_xargs, choices, uses_beam_search)` returns the value to
# put in the request's `extra_args`, or None to leave the request as it is.
Reader = Callable[[Any, Any, bool, int, bool], Any]
# This turns the `spec_decode_metrics` of a request's choices into its `completion_tokens_details`.
Usage = Callable[[Iterable[Any]], dict[str, int]]

_KEY = "prediction"


@functools.cache
def accept_predictions(flatten: Callable[[Any], Any]) -> None:
    """Lets vLLM's request models take a prediction. This must run before the app is built.

    `flatten` turns a prediction that is an object into a value that `vllm_xargs` takes.

    Anthropic's request drops an unknown field, and no request's `vllm_xargs` takes an object. Both
    happen as FastAPI validates the body, before any hook.
    """
    from vllm.entrypoints.anthropic.protocol import AnthropicMessagesRequest
    from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
    from vllm.entrypoints.openai.completion.protocol import CompletionRequest
    from vllm.entrypoints.openai.responses.protocol import ResponsesRequest

    def with_flat_prediction(given: Any) -> Any:
        if isinstance(given, dict) and isinstance(given.get(_KEY), dict):
            return given | {_KEY: flatten(given[_KEY])}
        return given

    AnthropicMessagesRequest.model_fields[_KEY] = FieldInfo.from_annotated_attribute(Any, None)
    for request in (
        AnthropicMessagesRequest,
        ChatCompletionRequest,
        CompletionRequest,
        ResponsesRequest,
    ):
        field = request.model_fields["vllm_xargs"]
        field.annotation = Annotated[field.annotation, BeforeValidator(with_flat_prediction)]
        request.model_rebuild(force=True)


def _xargs(request: Any) -> dict[str, Any]:
    """Returns the request's `vllm_xargs`, or an empty dict.

    A batch of chats does not declare the field, so there it may hold anything.
    """
    found = getattr(request, "vllm_xargs", None)
    return found if isinstance(found, dict) else {}


def _prediction_in(request: Any) -> Any:
    given = getattr(request, _KEY, None)
    return _xargs(request).get(_KEY) if given is None else given


def _count_prompts(completion: Any) -> int:
    """Counts the prompts in `prompt`, which is a text, a list of tokens, or a list of either."""
    prompt = completion.prompt
    return len(prompt) if isinstance(prompt, list) and prompt and type(prompt[0]) is not int else 1


@functools.cache
def read_predictions(read: Reader) -> None:
    """Has each route read its prediction once, in a thread, before a stream gets HTTP 200.

    Left in `vllm_xargs`, vLLM's way to pass a value to a plugin, it would be read on the event
    loop, once for each prompt.
    """
    from vllm.entrypoints.anthropic.serving import AnthropicServingMessages
    from vllm.entrypoints.openai.chat_completion.batch_serving import OpenAIServingChatBatch
    from vllm.entrypoints.openai.chat_completion.serving import OpenAIServingChat
    from vllm.entrypoints.openai.completion.serving import OpenAIServingCompletion
    from vllm.entrypoints.openai.responses.serving import OpenAIServingResponses
    from vllm.entrypoints.scale_out.token_in_token_out.serving import ServingTokens
    from vllm.utils.async_utils import make_async

    def read_in_thread(route: Any, *args: Any) -> Awaitable[Any]:
        return make_async(read, route.renderer._executor)(route.input_processor, *args)

    async def read_request(route: Any, request: Any, prompts: int) -> Any:
        if (given := _prediction_in(request)) is None:
            return None
        declared = vars(request)  # A field that this route does not declare may hold anything.
        choices = prompts * (declared.get("n") or 1)
        uses_beam_search = declared.get("use_beam_search", False)
        return await read_in_thread(
            route, given, _KEY in _xargs(request), choices, uses_beam_search
        )

    def run_before(route_class: type, method: str, prepare: Callable[..., Awaitable[None]]) -> None:
        original = getattr(route_class, method)

        @functools.wraps(original)
        async def prepared(self: Any, request: Any, *args: Any, **kwargs: Any) -> Any:
            await prepare(self, request)
            return await original(self, request, *args, **kwargs)

        setattr(route_class, method, prepared)

    async def prepare_request(route: Any, request: Any, prompts: int = 1) -> None:
        if tokens := await read_request(route, request, prompts):
            request.vllm_xargs = _xargs(request) | {_KEY: tokens}

    async def prepare_completion(route: Any, request: Any) -> None:
        await prepare_request(route, request, _count_prompts(request))

    async def prepare_token_request(route: Any, request: Any) -> None:
        params = request.sampling_params
        given = (params.extra_args or {}).get(_KEY)
        if given is not None and (
            tokens := await read_in_thread(route, given, True, params.n, False)
        ):
            params.extra_args = params.extra_args | {_KEY: tokens}

    run_before(OpenAIServingChat, "create_chat_completion", prepare_request)
    run_before(OpenAIServingResponses, "create_responses", prepare_request)
    run_before(OpenAIServingCompletion, "create_completion", prepare_completion)
    run_before(ServingTokens, "serve_tokens", prepare_token_request)

    to_chat = AnthropicServingMessages.to_chat_completion_request.__func__
    render_batch = OpenAIServingChatBatch.render_batch_chat_request

    @functools.wraps(to_chat)
    def to_chat_completion_request(cls: type, request: Any, *args: Any, **kwargs: Any) -> Any:
        chat = to_chat(cls, request, *args, **kwargs)
        setattr(chat, _KEY, getattr(request, _KEY, None))
        return chat

    @functools.wraps(render_batch)
    async def render_batch_chat_request(self: Any, request: Any) -> Any:
        tokens = await read_request(self, request, len(request.messages))
        if tokens:  # vLLM would copy and validate it again for each conversation.
            setattr(request, _KEY, None)
            _xargs(request).pop(_KEY, None)
        rendered = await render_batch(self, request)
        for chat in rendered[0] if tokens and isinstance(rendered, tuple) else ():
            chat.vllm_xargs = _xargs(chat) | {_KEY: tokens}
        return rendered

    AnthropicServingMessages.to_chat_completion_request = classmethod(to_chat_completion_request)
    OpenAIServingChatBatch.render_batch_chat_request = render_batch_chat_request


@functools.cache
def report_predictions(usage_of: Usage) -> None:
    """Adds the counts of predicted tokens to `usage`, on the chat and completions routes.

    Those are the routes on which OpenAI has these counts. No hook sees a reply's usage.
    """
    from vllm.entrypoints.openai.chat_completion.serving import OpenAIServingChat
    from vllm.entrypoints.openai.completion.serving import OpenAIServingCompletion
    from vllm.entrypoints.serve.engine.protocol import CompletionTokenUsageInfo

    chat, completion = OpenAIServingChat, OpenAIServingCompletion
    whole_chat = chat.chat_completion_full_generator
    streamed_chat = chat.chat_completion_stream_generator_raw
    whole_completion = completion.request_output_to_completion_response
    streamed_completion = completion.completion_stream_generator

    async def collecting_metrics(
        results: AsyncIterator[Any], metrics: dict[Any, Any]
    ) -> AsyncIterator[Any]:
        """Passes the results on, and stores each finished choice's metrics in `metrics`."""
        async for item in results:
            prompt, result = item if isinstance(item, tuple) else (0, item)
            for choice in result.outputs:
                if choice.finished():
                    metrics[prompt, choice.index] = choice.spec_decode_metrics
            yield item

    def with_usage(reply: Any, metrics: Iterable[Any]) -> Any:
        if usage := getattr(reply, "usage", None):
            details = dict(usage.completion_tokens_details or ()) | usage_of(metrics)
            usage.completion_tokens_details = CompletionTokenUsageInfo(**details)
        return reply

    @functools.wraps(whole_chat)
    async def whole_chat_with_counts(
        self: Any, request: Any, results: Any, *args: Any, **kwargs: Any
    ) -> Any:
        if _prediction_in(request) is None:
            return await whole_chat(self, request, results, *args, **kwargs)
        metrics: dict[Any, Any] = {}
        reply = await whole_chat(
            self, request, collecting_metrics(results, metrics), *args, **kwargs
        )
        return with_usage(reply, metrics.values())

    @functools.wraps(streamed_chat)
    def streamed_chat_with_counts(
        self: Any, request: Any, results: Any, *args: Any, **kwargs: Any
    ) -> Any:
        if _prediction_in(request) is None:
            return streamed_chat(self, request, results, *args, **kwargs)
        metrics: dict[Any, Any] = {}
        chunks = streamed_chat(self, request, collecting_metrics(results, metrics), *args, **kwargs)
        # Only the last chunk, which has no choices, knows the counts.
        return (
            chunk if getattr(chunk, "choices", None) else with_usage(chunk, metrics.values())
            async for chunk in chunks
        )

    @functools.wraps(whole_completion)
    def whole_completion_with_counts(
        self: Any, results: Any, request: Any, *args: Any, **kwargs: Any
    ) -> Any:
        reply = whole_completion(self, results, request, *args, **kwargs)
        if _prediction_in(request) is None:
            return reply
        choices = (choice for result in results for choice in result.outputs)
        return with_usage(reply, (choice.spec_decode_metrics for choice in choices))

    def last_event_with_counts(event: str, metrics: Iterable[Any]) -> str:
        """Adds the counts to the event with no choices, which carries the usage.

        This route's stream is already text. A reply cannot imitate the marker, because quotes are
        escaped inside a JSON string.
        """
        if '"choices":[]' not in event:
            return event
        chunk = json.loads(event.removeprefix("data: "))
        chunk["usage"]["completion_tokens_details"] = usage_of(metrics)
        return f"data: {json.dumps(chunk)}\n\n"

    @functools.wraps(streamed_completion)
    def streamed_completion_with_counts(
        self: Any, request: Any, inputs: Any, results: Any, *args: Any, **kwargs: Any
    ) -> Any:
        if _prediction_in(request) is None:
            return streamed_completion(self, request, inputs, results, *args, **kwargs)
        metrics: dict[Any, Any] = {}
        collected = collecting_metrics(results, metrics)
        events = streamed_completion(self, request, inputs, collected, *args, **kwargs)
        return (last_event_with_counts(event, metrics.values()) async for event in events)

    chat.chat_completion_full_generator = whole_chat_with_counts
    chat.chat_completion_stream_generator_raw = streamed_chat_with_counts
    completion.request_output_to_completion_response = whole_completion_with_counts
    completion.completion_stream_generator = streamed_completion_with_counts
