"""Refuses the speculative settings that vLLM has and our own device cannot honour."""

from collections.abc import Iterator
from typing import get_args

from vllm.config.speculative import MTPModelTypes
from vllm.utils.import_utils import resolve_obj_by_qualname
from vllm.v1.worker.gpu.spec_decode.speculator_config import get_custom_speculator_config_class

from vllm_ascend_spec.ascend.limits import MAX_DRAFT_TOKENS
from vllm_ascend_spec.ascend.ops.choice import verifies_with_ours
from vllm_ascend_spec.speculation.backend import Settings
from vllm_ascend_spec.speculation.catalog import (
    CORPUS,
    LOSSLESS_RULES,
    METHODS,
    WITH_LOOKUP,
    Method,
)
from vllm_ascend_spec.speculation.settings import checks
from vllm_ascend_spec.speculation.settings.refusal import Refusal, problems_in, raise_first

_TOO_MANY_DRAFT_TOKENS: Refusal[Settings] = Refusal(
    when=lambda s: s.get("num_speculative_tokens", 1) > MAX_DRAFT_TOKENS,
    cause=lambda s: (
        f"num_speculative_tokens is {s['num_speculative_tokens']}, but Ascend verifies at most "
        f"{MAX_DRAFT_TOKENS} draft tokens a step."
    ),
    remedy=f"Give 1 to {MAX_DRAFT_TOKENS}.",
)
_REFUSALS: list[Refusal[Settings]] = [
    _TOO_MANY_DRAFT_TOKENS,
    Refusal(
        when=lambda s: s.get(WITH_LOOKUP) and not verifies_with_ours(),
        cause=f"{WITH_LOOKUP} needs our own kernels.",
        remedy="Unset ASCEND_SPEC_KERNELS.",
    ),
    Refusal(
        when=lambda s: CORPUS in s and not verifies_with_ours(),
        cause=f"A {CORPUS} needs our own kernels.",
        remedy="Unset ASCEND_SPEC_KERNELS.",
    ),
    Refusal(
        when=checks.keys_for_a_platform,
        cause=lambda s: (
            f"vllm-ascend-spec cannot honour {checks.keys_for_a_platform(s)[0]} on this device."
        ),
        remedy="Remove it.",
    ),
    Refusal(
        when=lambda s: s.get("rejection_sample_method", "standard") not in LOSSLESS_RULES,
        cause=lambda s: (
            f"rejection_sample_method is {s['rejection_sample_method']!r}, but vllm-ascend-spec "
            "has only the lossless ones."
        ),
        remedy=f"Use {' or '.join(map(repr, LOSSLESS_RULES))}.",
    ),
]


def check_method(method: str) -> None:
    """Refuses a method that has no `Proposer`, since our runner takes nothing else.

    The proposer may be ours, or one that another package has registered.
    """
    if method in METHODS:
        return
    from vllm_ascend_spec.speculation.proposer import Proposer  # This imports the runner.

    config = get_custom_speculator_config_class(method)
    if config and issubclass(resolve_obj_by_qualname(config.speculator_class), Proposer):
        return
    hint = checks.did_you_mean(method, get_args(MTPModelTypes))
    if checks.vllm_has(method):
        hint = " Beside vllm-ascend, it steers any method of that platform's: see docs/guest.md."
    raise ValueError(
        f"vllm-ascend-spec does not carry the method {method!r}. It has: {', '.join(Method)}.{hint}"
    )


def problems(settings: Settings) -> Iterator[str]:
    """Yields each reason why our own device refuses the settings."""
    yield from checks.problems(settings)
    yield from problems_in(settings, _REFUSALS)


def check_settings(settings: Settings) -> None:
    raise_first(problems(settings))


def check_length(k: int) -> None:
    table = [checks.NO_DRAFT_TOKENS, _TOO_MANY_DRAFT_TOKENS]
    raise_first(problems_in({"num_speculative_tokens": k}, table))
