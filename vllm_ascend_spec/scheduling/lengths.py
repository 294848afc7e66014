"""The draft lengths that an engine and a request allow."""

from typing import Any

from vllm.v1.spec_decode.dynamic.utils import build_dynamic_sd_schedule_lookup

from vllm_ascend_spec.catalog.control import Control, control_of
from vllm_ascend_spec.catalog.methods import draft_lengths

REQUEST_CAP = "num_speculative_tokens"


def scheduled_ceilings(vllm_config: Any) -> set[int]:
    """The most drafts a step, which the user may have set by the size of the batch."""
    spec, ceiling = vllm_config.speculative_config, vllm_config.num_speculative_tokens
    if spec is None or not (schedule := spec.num_speculative_tokens_per_batch_size):
        return {ceiling}
    most_requests = vllm_config.scheduler_config.max_num_seqs
    return set(build_dynamic_sd_schedule_lookup(schedule, most_requests, ceiling)[1:])


def batch_lengths(vllm_config: Any) -> list[int]:
    """The lengths that a whole batch is expected to take."""
    ceilings = scheduled_ceilings(vllm_config)
    tunes = control_of(vllm_config) is Control.TUNES
    return sorted({*ceilings, *(draft_lengths(max(ceilings)) if tunes else ())})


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
