"""Interprets the fields of a prompt record as vLLM's chat completions route would."""

from collections.abc import Iterable
from typing import Any

from pydantic import ValidationError
from vllm import LLM, SamplingParams
from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
from vllm.exceptions import VLLMValidationError
from vllm.sampling_params import StructuredOutputsParams
from vllm.tool_parsers.utils import get_json_schema_from_tools

from vllm_ascend_spec.logs import reason
from vllm_ascend_spec.upstream import releases

# `bench` sets these itself: it times one streamed reply of one model, with its own cache salts.
_NOT_SENT = {"model", "stream", "stream_options", "n", "use_beam_search", "cache_salt"}


def unsent(names: Iterable[str]) -> list[str]:
    """Returns the names that `bench` does not send with a request.

    They are either no field of a chat request, such as a data set's `category`, or set by `bench`.
    """
    return sorted(set(names) - (ChatCompletionRequest.model_fields.keys() - _NOT_SENT))


def _request(messages: list[Any], fields: dict[str, Any]) -> ChatCompletionRequest:
    sent = {name: fields[name] for name in fields.keys() - unsent(fields)}
    try:
        return ChatCompletionRequest(messages=messages, **sent)
    except (ValidationError, VLLMValidationError) as error:
        raise ValueError(f"A server would refuse a record's fields. {reason(error)}") from None


def encode(llm: LLM, messages: list[Any], fields: dict[str, Any]) -> list[int]:
    """Returns the prompt's token ids, after the chat template if there is one.

    It generates one token, so that vLLM also refuses a prompt that is too long.
    """
    request, params = _request(messages, fields), SamplingParams(max_tokens=1)
    if not (request.chat_template or llm.get_tokenizer().chat_template):
        return llm.generate(messages[-1]["content"], params, use_tqdm=False)[0].prompt_token_ids
    (output,) = llm.chat(
        messages,
        params,
        use_tqdm=False,
        chat_template=request.chat_template,
        add_generation_prompt=request.add_generation_prompt,
        continue_final_message=request.continue_final_message,
        tools=request.tools and [tool.model_dump() for tool in request.tools],
        chat_template_kwargs=releases.chat_template_kwargs(llm, request),
    )
    return output.prompt_token_ids


def sampling_params(fields: dict[str, Any], defaults: dict[str, Any]) -> SamplingParams:
    """Returns the parameters that a server would use for a request with these fields."""
    request = _request([{"role": "user", "content": ""}], fields)
    # As on a server, a tool call that `tool_choice` forces must follow the tool's schema.
    if schema := get_json_schema_from_tools(request.tool_choice, request.tools):
        request.structured_outputs = StructuredOutputsParams(json=schema)
        request.response_format = None
    # `max_tokens` is deprecated, and reading it as an attribute would warn.
    max_tokens = request.max_completion_tokens or vars(request)["max_tokens"]
    return request.to_sampling_params(max_tokens, defaults)
