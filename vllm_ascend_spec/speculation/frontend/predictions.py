"""OpenAI's Predicted Outputs at the front end: reads a prediction, and reports what came of it."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, Literal

from pydantic import BaseModel, StrictInt, TypeAdapter, ValidationError
from vllm.config import VllmConfig
from vllm.exceptions import VLLMValidationError

from vllm_ascend_spec import upstream
from vllm_ascend_spec.logs import logger
from vllm_ascend_spec.speculation.backend import current_backend
from vllm_ascend_spec.speculation.frontend.metrics import count_unused_prediction
from vllm_ascend_spec.speculation.lookup.predicted_tokens import (
    MAX_PREDICTED_TOKENS,
    PREDICTION,
    pack_prediction,
)
from vllm_ascend_spec.speculation.scheduler import request_counts
from vllm_ascend_spec.speculation.scheduler.cap import request_cap

# vLLM sends the engine a copy of the prediction for each choice of each prompt: 16 MiB at most.
MAX_TOKENS_OVER_ALL_CHOICES = 2**22
_MAX_CHARACTERS_A_TOKEN = 32  # on average. A longer text is refused before it is tokenized
_USUAL_BYTES_A_TOKEN = 8  # a longer text is first counted, in pieces
_CHARACTERS_A_PIECE = 2**14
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


@dataclass(frozen=True)
class _Checked:
    """A prediction that a route has read, which all of the request's prompts share."""

    length: int
    packed: bytes = field(repr=False)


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


def _tokenize(text: str, tokenizer: Any, most: int) -> list[int]:
    if len(text) > most * _MAX_CHARACTERS_A_TOKEN:
        raise _too_long(f"{len(text):,} characters", most)
    if tokenizer is None:
        raise _refusal("is text, but the engine has no tokenizer. Give a list of token ids.")
    # JSON can hold half a surrogate pair, which no tokenizer takes.
    text = (data := text.encode(errors="replace")).decode()
    if len(data) > most * _USUAL_BYTES_A_TOKEN:
        # A tokenizer takes some 150 bytes of memory for each byte, so stop once there is no doubt.
        # A cut adds a token or two, which is nothing beside twice the limit.
        counted = 0
        for start in range(0, len(text), _CHARACTERS_A_PIECE):
            piece = text[start : start + _CHARACTERS_A_PIECE]
            counted += len(tokenizer.encode(piece, add_special_tokens=False))
            if counted > 2 * most:
                raise _too_long(f"over {2 * most:,} tokens", most)
    return tokenizer.encode(text, add_special_tokens=False)


def _check(given: Any, processor: Any, choices: int) -> _Checked:
    model = processor.vllm_config.model_config
    found, most = _text_or_tokens(given), min(model.max_model_len, MAX_PREDICTED_TOKENS)
    tokens = _tokenize(found, processor.tokenizer, most) if isinstance(found, str) else found
    if len(tokens) > most:
        raise _too_long(f"{len(tokens):,} tokens", most)
    if len(tokens) * choices > MAX_TOKENS_OVER_ALL_CHOICES:
        raise _refusal(
            f"has {len(tokens):,} tokens, and each of the request's {choices:,} choices (n times "
            f"the prompts) needs a copy, but the limit is {MAX_TOKENS_OVER_ALL_CHOICES:,} tokens "
            f"in all. Ask for at most {MAX_TOKENS_OVER_ALL_CHOICES // len(tokens):,} choices a "
            "request, or give a shorter prediction."
        )
    vocabulary = range(model.get_vocab_size())
    if (stray := next((token for token in tokens if token not in vocabulary), None)) is not None:
        raise _refusal(f"has the token id {stray}. Give ids from 0 to {vocabulary.stop - 1:,}.")
    return _Checked(len(tokens), pack_prediction(tokens))


def _set_aside(config: Any, why: str) -> None:
    logger.warning_once("A request's prediction is not used: %s.", _WHY_UNUSED[why])
    count_unused_prediction(config, why)


def _why_none_is_used(config: VllmConfig) -> str | None:
    reason = current_backend().capabilities(config).no_predictions_reason
    # Turning speculation on would not help a guest, so that reason comes first.
    return "speculation_off" if config.speculative_config is None and reason != "guest" else reason


def _admit(processor: Any, params: Any) -> None:
    """Leaves the engine a prediction's tokens, or no prediction. `params` is vLLM's own copy."""
    if (given := (getattr(params, "extra_args", None) or {}).get(PREDICTION)) is None:
        return
    config = processor.vllm_config
    if why := _why_none_is_used(config):  # the key may be meant for another plugin
        return _set_aside(config, why)
    checked = given if isinstance(given, _Checked) else _check(given, processor, params.n)
    if why := "opted_out" if request_cap(params) == 0 else None if checked.length else "empty":
        _set_aside(config, why)
    params.extra_args = params.extra_args | {PREDICTION: None if why else checked.packed}


def _read(
    processor: Any, given: Any, is_in_xargs: bool, choices: int, uses_beam_search: bool
) -> _Checked | None:
    """For a route. A server that uses no prediction refuses none."""
    config = processor.vllm_config
    if not (why := _why_none_is_used(config)) and not uses_beam_search:
        return _check(given, processor, choices)
    if uses_beam_search or not is_in_xargs:  # otherwise it goes on to `_admit`
        _set_aside(config, why or "beam_search")
    return None


def _usage(metrics: Iterable[Any]) -> dict[str, int]:
    """Over a request's choices, for `completion_tokens_details`."""
    counted = [each for each in metrics if isinstance(each, request_counts.PredictionMetrics)]
    names = ("accepted_prediction_tokens", "rejected_prediction_tokens")
    return {name: sum(getattr(each, name) for each in counted) for name in names}


def install(config: VllmConfig, serves: bool) -> None:
    upstream.after_processing_inputs(_admit)
    if serves:
        upstream.accept_predictions(_text_or_tokens)
        upstream.read_predictions(_read)
        upstream.report_predictions(_usage)
    if _why_none_is_used(config) is None:
        upstream.receive_prediction_counts(request_counts.finish)
