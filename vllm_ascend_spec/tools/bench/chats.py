"""Turns a chat request into what a server's engine would get, with vLLM's own render server."""

import asyncio
from argparse import Namespace
from collections.abc import Iterable
from copy import copy
from typing import Any, NamedTuple

from jinja2 import TemplateError
from starlette.datastructures import State
from vllm import SamplingParams
from vllm.config import VllmConfig
from vllm.entrypoints.common.cli_args import init_parser_plugin, validate_api_server_args
from vllm.entrypoints.launchers.render.app_state import init_render_app_state
from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
from vllm.entrypoints.scale_out.token_in_token_out.protocol import GenerateRequest
from vllm.exceptions import VLLMClientError
from vllm.renderers import BaseRenderer
from vllm.renderers.hf import HfRenderer
from vllm.sampling_params import StructuredOutputsParams
from vllm.tool_parsers.utils import get_json_schema_from_tools

from vllm_ascend_spec.logs import reason

# `bench` times one streamed reply of one model on one engine, with its own cache salts.
_NOT_SENT = {"model", "stream", "stream_options", "stream_interval", "n", "use_beam_search"}
_NOT_SENT |= {"cache_salt", "priority", "kv_transfer_params", "ec_transfer_params"}
_LAST_MESSAGE_ALONE = "{{ messages[-1].content }}"
REFUSALS = (ValueError, TemplateError, VLLMClientError)  # a server answers these with HTTP 400


class Rendered(NamedTuple):
    """A request, as a server's front end hands it to the engine."""

    token_ids: list[int]
    params: SamplingParams
    # These tell the engine whether a grammar holds at once, or only after the model has reasoned.
    reasoning_ended: bool | None = None
    reasoning_parser_kwargs: dict[str, Any] | None = None


def unsent(names: Iterable[str]) -> list[str]:
    """Returns the names that `bench` does not send with a request.

    They are either no field of a chat request, such as a data set's `id`, or set by `bench`.
    """
    return sorted(set(names) - (ChatCompletionRequest.model_fields.keys() - _NOT_SENT))


def refusal(error: BaseException) -> ValueError:
    return ValueError(f"A server would refuse this request. {reason(error)}")


def check_parsers(flags: Namespace) -> None:
    """Loads the parser plugins that the flags name, and refuses a parser that vLLM lacks."""
    init_parser_plugin(flags)
    if flags.enable_auto_tool_choice and not flags.tool_call_parser:
        raise ValueError("--enable-auto-tool-choice needs --tool-call-parser, as on a server.")
    try:
        validate_api_server_args(flags)
    except KeyError as error:
        raise ValueError(*error.args) from None


class FrontEnd:
    """Applies the chat template, and the tool and reasoning parsers, of `vllm serve`'s flags."""

    def __init__(self, config: VllmConfig, renderer: BaseRenderer, flags: Namespace) -> None:
        flags = copy(flags)
        flags.tool_server = None  # Only the Responses API calls it.
        self._has_no_template = isinstance(renderer, HfRenderer) and not (
            flags.chat_template or renderer.get_tokenizer().chat_template
        )
        if self._has_no_template:
            flags.chat_template = _LAST_MESSAGE_ALONE
        self._state = State()
        self._run = asyncio.new_event_loop().run_until_complete
        self._run(init_render_app_state(config, self._state, flags))

    @property
    def parses_tools(self) -> bool:
        renderer = self._state.online_renderer
        return renderer.use_harmony or bool(renderer.parser and renderer.parser.tool_parser_cls)

    def render(self, fields: dict[str, Any], sampling: dict[str, Any]) -> Rendered:
        """Renders a chat request. `sampling` has the defaults for its `fields`."""
        given = {"messages": [{"role": "user", "content": "."}]} | sampling | fields
        given.setdefault("add_special_tokens", self._has_no_template)
        # A server refuses a `max_tokens` that does not fit the context. The default is cut to fit.
        has_own_limit = fields.keys() & {"max_tokens", "max_completion_tokens"}
        if "max_tokens" not in fields:
            given.pop("max_tokens", None)
        try:
            request = ChatCompletionRequest(
                **{name: given[name] for name in given.keys() - unsent(given)}
            )
            if request.tools and not self.parses_tools:
                _force_without_a_parser(request)
            result = self._run(self._state.serving_render.render_chat_request(request))
        except REFUSALS as error:
            raise refusal(error) from None
        if not isinstance(result, GenerateRequest):
            raise refusal(ValueError(result.error.message))
        params, kwargs = result.sampling_params, result.reasoning_parser_kwargs
        if "max_tokens" in sampling and not has_own_limit:
            params.max_tokens = min(params.max_tokens, sampling["max_tokens"])
        return Rendered(
            token_ids=result.token_ids,
            params=params,
            reasoning_ended=result.reasoning_ended,
            reasoning_parser_kwargs=kwargs and kwargs.model_dump(),
        )


def _force_without_a_parser(request: ChatCompletionRequest) -> None:
    """Holds a forced call to its tool's JSON schema, as vLLM's generic tool parser does.

    The tools stay in the prompt. With no parser, a server would refuse any other `tool_choice`.
    """
    if schema := get_json_schema_from_tools(request.tool_choice, request.tools):
        request.structured_outputs = StructuredOutputsParams(json=schema)
        request.response_format = None
    request.tool_choice = request.tool_choice if request.tool_choice == "none" else None
