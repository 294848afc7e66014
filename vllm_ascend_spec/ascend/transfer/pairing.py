"""Checks that a decode node's KV cache is laid out as this prefill node's is.

Mooncake copies bytes. It cuts a page in proportion to the nodes' tensor-parallel sizes, but our
rows hold all of a rank's heads, so such a cut would mix up tokens and heads without an error. And
it leaves unwritten any layer that only the decode node has.
"""

import re
from collections.abc import Mapping

from vllm.config import VllmConfig
from vllm.distributed import get_pp_group

from vllm_ascend_spec.ascend.transfer.settings import SAME_SIZE_REMEDY, WHOLE_DRAFTER_REMEDY

BlockBytes = Mapping[str, int]  # A layer's name -> the bytes of a block of its keys or latents.
# A head's layers are numbered after the target's, or have another prefix, as a draft model's do.
_NUMBERED_LAYER = re.compile(r"(?:language_model\.)?model\.layers\.(\d+)\.")


def _is_the_drafters(config: VllmConfig, layer: str) -> bool:
    match = _NUMBERED_LAYER.match(layer)
    return not match or int(match[1]) >= config.model_config.get_total_num_hidden_layers()


def check_peer(config: VllmConfig, own: BlockBytes, theirs: BlockBytes, their_ranks: int) -> None:
    """Raises ValueError, which fails the decode node's request and is logged on both nodes."""
    own_ranks = config.parallel_config.tensor_parallel_size
    for layer in (name for name in own if theirs.get(name, own[name]) != own[name]):
        remedy = "Give both nodes the same model, --block-size, --dtype and --kv-cache-dtype."
        cause = ""
        if own_ranks != their_ranks:
            cause = " Grouped KV heads cannot be transferred between unequal tensor-parallel sizes."
            is_only_the_drafter = config.model_config.use_mla and _is_the_drafters(config, layer)
            remedy = WHOLE_DRAFTER_REMEDY if is_only_the_drafter else SAME_SIZE_REMEDY
        raise ValueError(
            f"A block of {layer} has {own[layer]:,} bytes on the prefill node ({own_ranks} ranks) "
            f"and {theirs[layer]:,} on the decode node ({their_ranks} ranks).{cause} {remedy}"
        )
    missing = [name for name in theirs if name not in own and _is_the_drafters(config, name)]
    if missing and get_pp_group().is_last_rank:  # Only the last pipeline stage has a drafter.
        raise ValueError(
            f"The decode node's drafter needs the KV cache of {missing[0]}, which the prefill node "
            "does not compute. Give both nodes the same drafter in --speculative-config."
        )
