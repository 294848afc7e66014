"""The cap that a request may put on its own draft length."""

from typing import Any

from pydantic import NonNegativeInt, TypeAdapter, ValidationError

REQUEST_CAP = "num_speculative_tokens"
_COUNT = TypeAdapter(NonNegativeInt)


def request_cap(sampling_params: Any) -> int | None:
    """What a request asks for through `vllm_xargs`. 0 opts out."""
    value = (getattr(sampling_params, "extra_args", None) or {}).get(REQUEST_CAP)
    try:
        return None if value is None else _COUNT.validate_python(str(value))
    except ValidationError:
        raise ValueError(
            f"vllm_xargs.{REQUEST_CAP} is {value!r:.40}. Give a whole number: 0 turns speculation "
            "off for this request, and more caps its draft length."
        ) from None
