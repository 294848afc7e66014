"""The front end of OpenAI's Predicted Outputs: checks a prediction and reports its counts."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from pydantic import ValidationError
from vllm.config import VllmConfig
from vllm.exceptions import VLLMValidationError

from vllm_ascend_spec import upstream
from vllm_ascend_spec.logs import logger
from vllm_ascend_spec.speculation.backend import current_backend
from vllm_ascend_spec.speculation.frontend.metrics import count_unused_prediction
from vllm_ascend_spec.speculation.frontend.prediction_forms import OPENAIS_FORM, parse_prediction
from vllm_ascend_spec.speculation.lookup.predicted_tokens import (
    MAX_PREDICTED_TOKENS,
    PREDICTION,
    pack_prediction,
)
from vllm_ascend_spec.speculation.scheduler import request_counts
from vllm_ascend_spec.speculation.scheduler.cap import is_seeded, request_cap

if TYPE_CHECKING:
    from vllm.sampling_params import SamplingParams
    from vllm.tokenizers import TokenizerLike
    from vllm.v1.engine.input_processor import InputProcessor
    from vllm.v1.metrics.stats import RequestSpecDecodeMetrics

# vLLM sends the engine a copy of the prediction for each choice of each prompt: 16 MiB at most.
MAX_TOKENS_OVER_ALL_CHOICES = 2**22
# A text that would need more characters per token to fit is refused before it is tokenized.
_MAX_CHARACTERS_PER_TOKEN = 32
# A text that would need more bytes per token to fit has its tokens counted in pieces first.
_USUAL_BYTES_PER_TOKEN = 8
_CHARACTERS_PER_PIECE = 2**14
# The keys are labels of the `unused_predictions` metric.
WHY_UNUSED = {
    "guest": "vllm-ascend-spec cannot extend this engine's worker or its scheduler",
    "lossy_verification": "verification is lossy, so copied draft tokens would change the reply",
    "self_drafting": "the target drafts for itself, which is untried with copied draft tokens",
    "watermark": "copied draft tokens would carry no watermark",
    "seeded": "its request samples with a seed, whose tokens here depend on the draft tokens",
    "speculation_off": "speculation is off. Any --speculative-config turns it on",
    "reference_kernels": "ASCEND_SPEC_KERNELS is 'reference'",
    "opted_out": "its request has num_speculative_tokens 0",
    "beam_search": "its request uses beam search",
    "empty": "it is empty",
}


@dataclass(frozen=True)
class _Checked:
    """A prediction that a route has read, which all of the request's prompts share."""

    length: int
    packed: bytes = field(repr=False)


def _refusal(problem: str) -> Exception:
    return VLLMValidationError(f"{PREDICTION} {problem}", parameter=PREDICTION)


def _too_long(size: str, limit: int) -> Exception:
    return _refusal(f"has {size}, but the limit is {limit:,} tokens. Give a shorter one.")


def _text_or_tokens(given: Any) -> str | list[int]:
    """Validates a prediction's form, and returns its text or its token ids."""
    try:
        return parse_prediction(given)
    except ValidationError:
        raise _refusal(f"is malformed. Give {OPENAIS_FORM}.") from None


def _tokenize(text: str, tokenizer: "TokenizerLike | None", limit: int) -> list[int]:
    """Returns the text's token ids. A text far over `limit` tokens is refused cheaply."""
    if len(text) > limit * _MAX_CHARACTERS_PER_TOKEN:
        raise _too_long(f"{len(text):,} characters", limit)
    if tokenizer is None:
        raise _refusal("is text, but the engine has no tokenizer. Give a list of token ids.")
    # JSON can hold half a surrogate pair, which no tokenizer takes.
    data = text.encode(errors="replace")
    text = data.decode()
    if len(data) > limit * _USUAL_BYTES_PER_TOKEN:
        # A tokenizer takes some 150 bytes of memory for each byte of text, so this stops as soon as
        # the text is clearly too long. Each cut adds a token or two, far less than the margin.
        counted = 0
        for start in range(0, len(text), _CHARACTERS_PER_PIECE):
            piece = text[start : start + _CHARACTERS_PER_PIECE]
            counted += len(tokenizer.encode(piece, add_special_tokens=False))
            if counted > 2 * limit:
                raise _too_long(f"over {2 * limit:,} tokens", limit)
    return tokenizer.encode(text, add_special_tokens=False)


def _check(given: Any, processor: "InputProcessor", choices: int) -> _Checked:
    """Tokenizes and packs a prediction, and refuses one that the engine could not take."""
    model = processor.vllm_config.model_config
    found = _text_or_tokens(given)
    limit = min(model.max_model_len, MAX_PREDICTED_TOKENS)
    tokens = _tokenize(found, processor.tokenizer, limit) if isinstance(found, str) else found
    if len(tokens) > limit:
        raise _too_long(f"{len(tokens):,} tokens", limit)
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


def _note_unused(config: VllmConfig, why: str) -> None:
    logger.warning_once("A request's prediction is not used: %s.", WHY_UNUSED[why])
    count_unused_prediction(config, why)


def _why_none_is_used(config: VllmConfig) -> str | None:
    """Returns why this server uses no predictions, as a key of `WHY_UNUSED`, or else None."""
    reason = current_backend().capabilities(config).no_predictions_reason
    # Turning speculation on would not help on an unknown worker, so that reason comes first.
    return "speculation_off" if config.speculative_config is None and reason != "guest" else reason


def _why_not_this_one(
    config: VllmConfig, params: "SamplingParams", checked: _Checked
) -> str | None:
    if request_cap(params) == 0:
        return "opted_out"
    if is_seeded(params) and not current_backend().capabilities(config).has_our_kernels:
        return "seeded"
    return None if checked.length else "empty"


def _admit(processor: "InputProcessor", params: Any) -> None:
    """Replaces a request's prediction by its packed tokens, or by None if it is of no use.

    `params` is vLLM's own copy of the `SamplingParams`, or None for a pooling request.
    """
    if (given := (getattr(params, "extra_args", None) or {}).get(PREDICTION)) is None:
        return
    config = processor.vllm_config
    if why := _why_none_is_used(config):  # The key stays, as it may be meant for another plugin.
        return _note_unused(config, why)
    checked = given if isinstance(given, _Checked) else _check(given, processor, params.n)
    if why := _why_not_this_one(config, params, checked):
        _note_unused(config, why)
    params.extra_args = params.extra_args | {PREDICTION: None if why else checked.packed}


def _read(
    processor: "InputProcessor", given: Any, is_in_xargs: bool, choices: int, uses_beam_search: bool
) -> _Checked | None:
    """Checks a prediction for an HTTP route, or returns None if it will not be used.

    A server that uses no predictions refuses none.
    """
    config = processor.vllm_config
    if not (why := _why_none_is_used(config)) and not uses_beam_search:
        return _check(given, processor, choices)
    if uses_beam_search or not is_in_xargs:  # Otherwise it reaches `_admit`, which counts it.
        _note_unused(config, why or "beam_search")
    return None


def _usage(metrics: Iterable["RequestSpecDecodeMetrics | None"]) -> dict[str, int]:
    """Sums the counts of a request's choices, for `completion_tokens_details`."""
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
