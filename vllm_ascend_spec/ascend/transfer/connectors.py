"""Fits a worker's KV connector to our caches."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from torch import Tensor
from vllm.config import VllmConfig
from vllm.distributed.kv_transfer import get_kv_transfer_group

from vllm_ascend_spec import upstream
from vllm_ascend_spec.ascend.limits import TRANSFER_ALIGNMENT
from vllm_ascend_spec.ascend.transfer.pairing import check_peer
from vllm_ascend_spec.ascend.transfer.settings import EXAMPLE, MOONCAKE, connector_of


def before_registration(config: VllmConfig) -> None:
    """Runs once the connector exists, and before it is given the caches."""
    if connector_of(config) == MOONCAKE:
        upstream.check_mooncake_peers(get_kv_transfer_group(), partial(check_peer, config))
        upstream.align_mooncake_regions(get_kv_transfer_group(), TRANSFER_ALIGNMENT)


def after_registration(config: VllmConfig, caches: Mapping[str, Tensor]) -> None:
    if connector_of(config) == EXAMPLE:
        connector = get_kv_transfer_group()
        upstream.decorate(connector, "wait_for_save", partial(_save_every_cache, connector, caches))


def _save_every_cache(
    connector: Any, caches: Mapping[str, Tensor], wait_for_save: Callable[[], None]
) -> None:
    """Saves the step's prompts once the target and the drafter have both run.

    vLLM calls the connector from its own attention layer. That misses latent attention, and a block
    drafter that has written its context without a forward pass.
    """
    for name, cache in caches.items():
        connector.save_kv_layer(name, cache, None)
    wait_for_save()
