"""Gathers the settings from vLLM's flags and from SageMaker's variables."""

import difflib
import os
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from vllm_ascend_spec import environment
from vllm_ascend_spec.logs import logger
from vllm_ascend_spec.speculation.catalog import METHODS
from vllm_ascend_spec.speculation.settings.parsing import normalize, typed

if TYPE_CHECKING:
    from vllm.engine.arg_utils import EngineArgs

CONFIG = "OPTION_SPECULATIVE_CONFIG"
DRAFT_MODEL = "OPTION_SPECULATIVE_DRAFT_MODEL"
LENGTH = "OPTION_SPECULATIVE_LENGTH"
# The entry point of SageMaker's vLLM image turns this into the flag. Elsewhere it acts like CONFIG.
IMAGE_CONFIG = "SM_VLLM_SPECULATIVE_CONFIG"
VARIABLES = (CONFIG, IMAGE_CONFIG, DRAFT_MODEL, LENGTH)
_READ_BY_THE_CONTAINER = ("OPTION_SPECULATIVE_TELEMETRY",)
_DEFAULT_LENGTH = 5
_WEIGHT_FREE = [name for name, method in METHODS.items() if not method.record.has_weights]
_SHORT_FLAGS = {
    "spec_method": "method",
    "spec_model": "model",
    "spec_tokens": "num_speculative_tokens",
}


def _refuse(problem: str) -> None:
    raise ValueError(problem)


def gather(
    engine_args: "EngineArgs", on_stray_variable: Callable[[str], None] = _refuse
) -> dict[str, Any] | None:
    """Returns the normalized settings, or None if speculation is off. Flags override variables.

    If no flag is given, `on_stray_variable` gets a message for each misspelt variable.
    """
    settings = _from_flags(engine_args)
    if settings is None:
        for problem in _stray_variables():
            on_stray_variable(problem)
        settings = _from_environment()
    else:
        settings = _reconcile_with_variables(settings)
    # An older way to choose a method with no weights is to name it as the model, as in "[ngram]".
    named = str((settings or {}).get("model")).strip("[]")
    if settings and named in _WEIGHT_FREE and settings.setdefault("method", named) in _WEIGHT_FREE:
        del settings["model"]
    return settings


def complete_length(settings: dict[str, Any], stated: int | None) -> None:
    """Gives `num_speculative_tokens` a default: the length that the checkpoint states.

    Failing that, a drafter that SageMaker's variable names gets SageMaker's default.
    """
    named = environment.read(DRAFT_MODEL)
    from_sagemaker = named and _same_folder(os.path.expanduser(named), settings["model"])
    if length := stated or (_DEFAULT_LENGTH if from_sagemaker else None):
        settings.setdefault("num_speculative_tokens", length)


def _same_folder(one: str, other: str) -> bool:
    return os.path.realpath(one) == os.path.realpath(other)


def _reconcile_with_variables(flag: dict[str, Any]) -> dict[str, Any]:
    """Returns the settings to use when a flag is given, and warns of any variable it overrides."""
    with suppress(ValueError):
        # SageMaker's containers copy the variable to the flag, which is no conflict.
        if flag == _config_variable()[1]:
            return _from_environment() or flag
    if ignored := [name for name in VARIABLES if environment.read(name)]:
        logger.warning("--speculative-config takes precedence over %s.", " and ".join(ignored))
    return flag


def _from_flags(engine_args: "EngineArgs") -> dict[str, Any] | None:
    """Merges --speculative-config with --spec-method, --spec-model and --spec-tokens."""
    given = engine_args.speculative_config
    settings = None if given is None else normalize(given, "--speculative-config")
    for attribute, key in _SHORT_FLAGS.items():
        if (value := getattr(engine_args, attribute)) is not None:
            flag = "--" + attribute.replace("_", "-")
            settings = settings or {}
            if key in settings:
                raise ValueError(f"{flag} and --speculative-config both set {key}. Keep one.")
            settings |= normalize({key: value}, flag)
    return settings


def hand_over(engine_args: "EngineArgs", settings: dict[str, Any]) -> None:
    """Puts the gathered settings where vLLM reads them, and nowhere else."""
    engine_args.speculative_config = settings
    for attribute in _SHORT_FLAGS:
        setattr(engine_args, attribute, None)


def _stray_variables() -> Iterator[str]:
    """Yields a message for each variable that is named like SageMaker's and that nothing reads."""
    for name in os.environ:
        ours = name.upper().startswith("OPTION_SPECULATIVE")
        if ours and name not in VARIABLES + _READ_BY_THE_CONTAINER and environment.read(name):
            (nearest,) = difflib.get_close_matches(name.upper(), VARIABLES, n=1, cutoff=0)
            yield f"{name} is set, but nothing reads it. Did you mean {nearest}?"


def _config_variable() -> tuple[str, dict[str, Any] | None]:
    """Returns the name of the variable with the JSON settings, and those settings or None."""
    texts = {name: environment.read(name) for name in (CONFIG, IMAGE_CONFIG)}
    given = {name: normalize(text, name) for name, text in texts.items() if text}
    if len(given) > 1 and given[CONFIG] != given[IMAGE_CONFIG]:
        raise ValueError(f"{CONFIG} and {IMAGE_CONFIG} differ. Make them agree, or unset one.")
    return next(iter(given.items()), (CONFIG, None))


def _from_environment() -> dict[str, Any] | None:
    """Merges SageMaker's variables into one dict of settings, and refuses any contradiction."""
    source, config = _config_variable()
    model = environment.read(DRAFT_MODEL)
    length = environment.read(LENGTH)
    if config is None and model is None:
        if length is not None:
            raise ValueError(
                f"{LENGTH} is set, but no drafter is. Set {DRAFT_MODEL} or {CONFIG}, or unset it."
            )
        return None
    settings = config or {}

    def contradiction(variable: str, value: Any, key: str) -> ValueError:
        return ValueError(
            f"{variable} is {value!r}, but {source} has {key} {settings[key]!r}. "
            "Make them agree, or unset one."
        )

    if model is not None:
        model = os.path.expanduser(model)
        if settings.get("method") in _WEIGHT_FREE:
            raise contradiction(DRAFT_MODEL, model, "method")
        if not _same_folder(settings.setdefault("model", model), model):
            raise contradiction(DRAFT_MODEL, model, "model")
    if length is not None:
        count = typed(LENGTH, length, int)
        if settings.setdefault("num_speculative_tokens", count) != count:
            raise contradiction(LENGTH, count, "num_speculative_tokens")
    logger.info("Speculative settings from the environment: %s", settings)
    return settings
