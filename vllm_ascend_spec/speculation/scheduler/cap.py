"""The cap that a request may put on its own draft length."""

from typing import TYPE_CHECKING

from pydantic import NonNegativeInt, TypeAdapter, ValidationError

if TYPE_CHECKING:
    from vllm.sampling_params import SamplingParams

REQUEST_CAP = "num_speculative_tokens"
_COUNT = TypeAdapter(NonNegativeInt)


def request_cap(sampling_params: "SamplingParams | None") -> int | None:
    """Returns the cap that a request sets through `vllm_xargs`, if any. A cap of 0 opts out."""
    value = (getattr(sampling_params, "extra_args", None) or {}).get(REQUEST_CAP)
    try:
        return None if value is None else _COUNT.validate_python(str(value))
    except ValidationError:
        raise ValueError(
            f"vllm_xargs.{REQUEST_CAP} is {value!r:.40}. Give a whole number: 0 turns speculation "
            "off for this request, and more caps its draft length."
        ) from None


def is_seeded(sampling_params: "SamplingParams | None") -> bool:
    """Tells whether a request samples with a seed. Under vLLM's rejection sampler, its tokens then
    depend on its drafts."""
    params = sampling_params
    return params is not None and params.seed is not None and params.temperature > 0
