"""OpenAI's Predicted Outputs at the front end: reads a prediction, and reports what came of it."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Literal

from pydantic import BaseModel, StrictInt, TypeAdapter, ValidationError
from vllm.exceptions import VLLMValidationError
from vllm.v1.metrics.stats import RequestSpecDecodeMetrics

from vllm_ascend_spec import device, upstream
from vllm_ascend_spec.catalog.copies import MOST_PREDICTED_TOKENS, PREDICTION, prediction_of
from vllm_ascend_spec.kernels.choice import verifies_with_ours
from vllm_ascend_spec.logs import logger
from vllm_ascend_spec.scheduling.cap import request_cap
from vllm_ascend_spec.scheduling.metrics import count_unused_prediction

_MOST_CHARACTERS_A_TOKEN = 32  # on average. A longer text is refused before it is tokenized
_WHY_UNUSED = {
    "guest": "another platform has the device, and vllm-ascend-spec is its guest",
    "speculation_off": "speculation is off. Any --speculative-config turns it on",
    "reference_kernels": "ASCEND_SPEC_KERNELS is 'reference'",
    "opted_out": "its request has num_speculative_tokens 0",
    "beam_search": "its request uses beam search",
    "empty": "it is empty",
}


class _Part(BaseModel):
    type: Literal["text"]
    text: str


class _Content(BaseModel):
    type: Literal["content"]
    content: str | list[_Part]


_FORMS: TypeAdapter[_Content | str | list[int]] = TypeAdapter(_Content | str | list[StrictInt])


@dataclass
class PredictionMetrics(RequestSpecDecodeMetrics):
    accepted_prediction_tokens: int = 0
    rejected_prediction_tokens: int = 0


def _refusal(problem: str) -> Exception:
    return VLLMValidationError(f"{PREDICTION} {problem}", parameter=PREDICTION)


def _too_long(size: str, most: int) -> Exception:
    return _refusal(f"has {size}, but the limit is {most:,} tokens. Give a shorter one.")


def _text_or_tokens(given: Any) -> str | list[int]:
    try:
        found = _FORMS.validate_python(given)
    except ValidationError:
        raise _refusal(
            'is malformed. Give {"type": "content", "content": C}, where C is a string or a list '
            'of {"type": "text", "text": "..."}.'
        ) from None
    if not isinstance(found, _Content):
        return found
    parts = found.content
    return parts if isinstance(parts, str) else "".join(part.text for part in parts)


def _tokens(given: Any, model: Any, tokenizer: Any) -> list[int]:
    found, most = _text_or_tokens(given), min(model.max_model_len, MOST_PREDICTED_TOKENS)
    if isinstance(found, str):
        if len(found) > most * _MOST_CHARACTERS_A_TOKEN:
            raise _too_long(f"{len(found):,} characters", most)
        if tokenizer is None:
            raise _refusal("is text, but the engine has no tokenizer. Give a list of token ids.")
        # JSON can hold half a surrogate pair, which no tokenizer takes.
        text = found.encode(errors="replace").decode()
        tokens: list[int] = tokenizer.encode(text, add_special_tokens=False)
    else:
        tokens = found
    if len(tokens) > most:
        raise _too_long(f"{len(tokens):,} tokens", most)
    vocabulary = range(model.get_vocab_size())
    if (stray := next((token for token in tokens if token not in vocabulary), None)) is not None:
        raise _refusal(f"has the token id {stray}. Give ids from 0 to {vocabulary.stop - 1:,}.")
    return tokens


def _set_aside(config: Any, why: str) -> None:
    logger.warning_once("A request's prediction is not used: %s.", _WHY_UNUSED[why])
    count_unused_prediction(config, why)


def _why_none_is_used(config: Any) -> str | None:
    if not device.is_active():
        return "guest"
    if config.speculative_config is None:
        return "speculation_off"
    return None if verifies_with_ours() else "reference_kernels"


def _admit(processor: Any, params: Any) -> None:
    """Leaves the engine a prediction's tokens, or no prediction. `params` is vLLM's own copy."""
    if (given := prediction_of(params)) is None:
        return
    config = processor.vllm_config
    if why := _why_none_is_used(config):  # the key may be meant for another plugin
        return _set_aside(config, why)
    tokens = _tokens(given, config.model_config, processor.tokenizer)
    if why := "opted_out" if request_cap(params) == 0 else None if tokens else "empty":
        _set_aside(config, why)
    params.extra_args = params.extra_args | {PREDICTION: None if why else tokens}


def _read_chat(processor: Any, request: Any) -> None:
    """Before a stream is answered with HTTP 200. A server that uses no prediction refuses none."""
    config, given = processor.vllm_config, request.prediction
    if why := _why_none_is_used(config) or (request.use_beam_search and "beam_search"):
        return _set_aside(config, why)
    tokens = _tokens(given, config.model_config, processor.tokenizer)
    request.vllm_xargs = (request.vllm_xargs or {}) | {PREDICTION: tokens}


def _usage(metrics: Iterable[Any]) -> dict[str, int]:
    """Over a request's choices, for `completion_tokens_details`."""
    counted = [each for each in metrics if isinstance(each, PredictionMetrics)]
    names = ("accepted_prediction_tokens", "rejected_prediction_tokens")
    return {name: sum(getattr(each, name) for each in counted) for name in names}


def install(serves: bool) -> None:
    upstream.after_processing_inputs(_admit)
    if serves:  # `vllm.LLM` need not import the server
        upstream.around_predicted_chats(_read_chat, _usage)
    if device.is_active():
        upstream.receive_prediction_counts(PredictionMetrics)
