"""The draft lengths that an engine and a request allow."""

from typing import Any

from vllm_ascend_spec.methods import ADAPTIVE_LENGTH, draft_lengths

REQUEST_CAP = "num_speculative_tokens"


def is_adaptive(speculative_config: Any) -> bool:
    return (speculative_config.speculator_options or {}).get(ADAPTIVE_LENGTH, True)


def batch_lengths(vllm_config: Any) -> list[int]:
    """The lengths that a whole batch is expected to take."""
    spec = vllm_config.speculative_config
    if spec is None:
        return [0]
    ceiling = spec.num_speculative_tokens
    scheduled = (min(row[2], ceiling) for row in spec.num_speculative_tokens_per_batch_size or ())
    return sorted({*scheduled, *(draft_lengths(ceiling) if is_adaptive(spec) else [ceiling])})


def graph_query_lens(vllm_config: Any, extra_rows: int) -> dict[int, int]:
    """Rows a request -> the most requests, as vLLM's graph managers take them."""
    most_requests = vllm_config.scheduler_config.max_num_seqs
    return {length + extra_rows: most_requests for length in batch_lengths(vllm_config)}


def request_cap(sampling_params: Any) -> int | None:
    """What a request asks for through `vllm_xargs`. 0 opts out."""
    value = (getattr(sampling_params, "extra_args", None) or {}).get(REQUEST_CAP)
    if value is None:
        return None
    text = str(value).strip().removesuffix(".0")
    if not text.isdecimal():
        raise ValueError(
            f"vllm_xargs.{REQUEST_CAP} is {value!r}. Give a whole number: 0 turns speculation "
            "off for this request, and more caps its draft length."
        )
    return int(text)
