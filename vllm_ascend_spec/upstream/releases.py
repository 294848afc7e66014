"""What differs between the releases of vLLM that version.py lists.

No other module asks which release is installed. Where only one release passes a parameter, our
override or torch fallback takes it as an optional one.
"""

import functools
from typing import TYPE_CHECKING, Any

from vllm_ascend_spec.upstream.version import vllm_version

if TYPE_CHECKING:
    from vllm.v1.kv_cache_interface import KVCacheConfig
    from vllm.v1.worker.gpu.buffer_utils import UvaBackedTensor
    from vllm.v1.worker.gpu.sample.states import SamplingStates

# A key of --speculative-config that an older release lacks -> the release that added it.
NEWER_SETTINGS = {"draft_temperature_scale": "0.36.0", "prefill_skip_draft_verification": "0.36.0"}
# With these methods of 0.36 the target drafts for itself, in rows that its speculator adds.
SELF_DRAFTING_METHODS = ("single_forward", "double_forward")


def is_unset(value: object) -> bool:
    """Tells whether a field of vLLM's config still waits for its default.

    0.35 leaves None in such a field, and 0.36 a placeholder.
    """
    from vllm.config import utils

    return getattr(utils, "is_runtime_default", lambda value: value is None)(value)


def draft_temperature(states: "SamplingStates") -> "UvaBackedTensor":
    """Returns [slots]: the temperature at which each request's draft tokens are drawn.

    That is the request's own, and the same object, unless 0.36's `draft_temperature_scale` is set.
    """
    return getattr(states, "draft_temperature", states.temperature)


def sizes_of_other_pools(cache: "KVCacheConfig") -> list[int]:
    """Returns the blocks in each pool but the first. In 0.35 all groups share that one."""
    return [cache.pool_num_blocks(pool) for pool in getattr(cache, "block_pool_ids", ()) if pool]


@functools.cache
def keep_prompt_ranks_in_int32() -> None:
    """Narrows the ranks of a prompt's logprobs, which 0.36 passes to `masked_fill_`.

    vLLM computes them as int64, for which Ascend runs that operator on its slow AICPU.
    """
    if vllm_version() == "0.35.0":
        return
    from vllm.v1.worker.gpu.sample import prompt_logprob

    compute = prompt_logprob.compute_topk_scores

    def compute_topk_scores(*args: Any, **kwargs: Any) -> Any:
        scores = compute(*args, **kwargs)
        return scores._replace(selected_token_ranks=scores.selected_token_ranks.int())

    prompt_logprob.compute_topk_scores = compute_topk_scores


def passes_single_token() -> bool:
    """Tells whether vLLM's `get_num_sampled_and_rejected` has the parameter `single_token`."""
    return vllm_version() != "0.35.0"


def dflash_writes_past_the_context() -> bool:
    """Tells whether vLLM's kernel gives a DFlash row past `max_model_len` a place in the KV cache.

    That place belongs to an earlier token, whose entry is still read.
    """
    return vllm_version() == "0.35.0"
