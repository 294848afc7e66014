"""Splits the layers into groups, each with a block table of its own, and lays out their pages.

A block belongs to one group at a time, so the groups' layers may lie over each other. But Ascend
wants a layer's keys in one run of memory and its values in another, and then only pages of one size
line up. So a block is some *lanes* of each size of page, and a lane holds one layer of each group.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator
from itertools import product
from typing import Any

from vllm.v1.core.kv_cache_planning import (
    DefaultKVCacheConfigBuilder,
    can_share_block_table,
    unify_hybrid_kv_cache_specs,
)
from vllm.v1.kv_cache_interface import (
    KVCacheConfig,
    KVCacheGroup,
    KVCacheTensor,
    compute_layout_strides,
)

from vllm_ascend_spec.ascend.limits import MAX_CACHE_ELEMENTS
from vllm_ascend_spec.logs import logger

_MAX_GROUPS = 8  # each adds a table and a mask to every step
_LEAST_SAVING = 0.1  # for which more groups are worth that

Layers = dict[str, Any]  # vLLM's KVCacheLayerConfig, by name


def _lanes(groups: list[KVCacheGroup]) -> Counter[int]:
    """Bytes of a page -> lanes."""
    lanes = Counter[int]()
    for group in groups:
        lanes |= Counter(spec.page_size_bytes for spec in group.kv_cache_specs.values())
    return lanes


def _bytes_a_block(groups: list[KVCacheGroup]) -> int:
    return sum(page * count for page, count in _lanes(groups).items())


def _kinds(layers: Layers) -> list[Layers]:
    """Those that free their blocks alike: full attention, and each size of window."""
    kinds: list[Layers] = []
    for name, layer in layers.items():
        kind = next((k for k in kinds if can_share_block_table(k | {name: layer})), None)
        if kind is None:
            kinds.append(kind := {})
        kind[name] = layer
    return kinds


def _split(kind: Layers, ways: int) -> list[KVCacheGroup]:
    names = sorted(kind, key=lambda name: kind[name].spec.page_size_bytes)
    return [KVCacheGroup.from_layers({n: kind[n] for n in names[i::ways]}) for i in range(ways)]


def _groupings(layers: Layers) -> Iterator[list[KVCacheGroup]]:
    """Fewest groups first."""
    kinds = _kinds(layers)
    if not all(KVCacheGroup.from_layers(kind).sliding_window_reach for kind in kinds):
        unify_hybrid_kv_cache_specs(whole := dict(layers))
        yield [KVCacheGroup.from_layers(whole)]  # in which windows keep every block
    choices = product(*(range(1, min(len(kind), _MAX_GROUPS) + 1) for kind in kinds))
    for ways in sorted(choices, key=sum):
        if sum(ways) <= max(_MAX_GROUPS, len(kinds)):
            yield [group for each in zip(kinds, ways, strict=True) for group in _split(*each)]


def _within_the_operators_limit(vllm_config: Any, groups: list[KVCacheGroup], blocks: int) -> int:
    """Attention takes all of a layer's keys as one tensor, and counts its elements in 32 bits."""
    specs = [spec for group in groups for spec in group.kv_cache_specs.values()]
    keys_a_block = max((s.page_size_bytes // 2 // s.dtype.itemsize for s in specs), default=1)
    if blocks <= (most := MAX_CACHE_ELEMENTS // keys_a_block):
        return blocks
    needed = sum(group.max_allocated_blocks_per_request(vllm_config) for group in groups)
    if needed >= most:  # one block is vLLM's null block
        raise ValueError(
            f"A request of full length needs {needed:,} blocks of the KV cache, but Ascend's "
            f"attention addresses {most - 1:,} of this model's. Lower --max-model-len, or raise "
            "--tensor-parallel-size."
        )
    logger.info_once(
        "The KV cache has %d blocks, not the %d that would fit in memory: Ascend's attention "
        "addresses no more.",
        most,
        blocks,
    )
    return most


class CacheBuilder(DefaultKVCacheConfigBuilder):
    def get_kv_cache_groups(self, vllm_config: Any, layer_configs: Layers) -> list[KVCacheGroup]:
        """Those in which a request of full length takes the least memory."""
        one_group = vllm_config.scheduler_config.disable_hybrid_kv_cache_manager
        if one_group or not layer_configs or can_share_block_table(layer_configs):
            return super().get_kv_cache_groups(vllm_config, layer_configs)

        def bytes_a_request(groups: list[KVCacheGroup]) -> int:
            blocks = sum(group.max_allocated_blocks_per_request(vllm_config) for group in groups)
            return blocks * _bytes_a_block(groups)

        best, *others = _groupings(layer_configs)
        for groups in others:
            if bytes_a_request(groups) < (1 - _LEAST_SAVING) * bytes_a_request(best):
                best = groups
        return best

    def get_kv_cache_config_from_groups(
        self, vllm_config: Any, kv_cache_groups: list[KVCacheGroup], num_blocks: int
    ) -> KVCacheConfig:
        num_blocks = _within_the_operators_limit(vllm_config, kv_cache_groups, num_blocks)
        config = super().get_kv_cache_config_from_groups(vllm_config, [], num_blocks)
        config.num_blocks, config.kv_cache_groups = num_blocks, kv_cache_groups
        config.needs_kv_cache_zeroing = True  # see zeroing.py
        layout, starts, size = vllm_config.cache_config.get_resolved_kv_cache_layout(), {}, 0
        for page, lanes in _lanes(kv_cache_groups).items():
            starts[page], size = size, size + lanes * page * num_blocks
        for group in kv_cache_groups:
            free, by_spec = dict(starts), defaultdict(list)
            for name, spec in group.kv_cache_specs.items():
                by_spec[spec].append(name)
            for spec, names in by_spec.items():
                strides = compute_layout_strides(spec, num_blocks, len(names), layout)[:2]
                offset = free[page := spec.page_size_bytes]
                config.kv_cache_tensors.append(KVCacheTensor(size, names, *strides, offset))
                free[page] += len(names) * page * num_blocks
        return config
