"""Splits the layers into KV cache groups, each with its own block table, and lays out their pages.

A block belongs to one group at a time, so layers of different groups may share memory. But Ascend
needs all of a layer's keys to be contiguous, and all of its values too, and then only pages of the
same size and number of head slots line up. So a block consists of some *lanes* for each such page.
A lane is the room for one page, and it holds at most one layer of each group.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator
from itertools import product
from typing import NamedTuple

from vllm.config import VllmConfig
from vllm.v1.core.kv_cache_planning import (
    DefaultKVCacheConfigBuilder,
    can_share_block_table,
    unify_hybrid_kv_cache_specs,
)
from vllm.v1.kv_cache_interface import (
    KVCacheConfig,
    KVCacheGroup,
    KVCacheLayerConfig,
    KVCacheSpec,
    KVCacheTensor,
    compute_layout_strides,
)

from vllm_ascend_spec.ascend.limits import MAX_CACHE_ELEMENTS
from vllm_ascend_spec.logs import logger
from vllm_ascend_spec.upstream.kv_cache import ZeroedKVCacheConfig

_MAX_GROUPS = 8  # each group adds a block table and a mask to every step
_MIN_SAVING = 0.1  # the share of a request's memory that another grouping must save to be chosen

Layers = dict[str, KVCacheLayerConfig]  # by layer name


class _Page(NamedTuple):
    bytes: int
    head_slots: int  # 2 for keys and values, and 1 for each cache of latent attention

    @classmethod
    def of(cls, spec: KVCacheSpec) -> "_Page":
        return cls(spec.page_size_bytes, spec.num_heads)


def _lanes(groups: list[KVCacheGroup]) -> Counter[_Page]:
    """Returns the lanes for each page: the most layers that any group has of it."""
    lanes = Counter[_Page]()
    for group in groups:
        lanes |= Counter(map(_Page.of, group.kv_cache_specs.values()))
    return lanes


def _bytes_per_block(groups: list[KVCacheGroup]) -> int:
    return sum(page.bytes * count for page, count in _lanes(groups).items())


def _kinds(layers: Layers) -> list[Layers]:
    """Partitions the layers by how they free blocks: full attention, and each size of window."""
    kinds: list[Layers] = []
    for name, layer in layers.items():
        kind = next((k for k in kinds if can_share_block_table(k | {name: layer})), None)
        if kind is None:
            kind = {}
            kinds.append(kind)
        kind[name] = layer
    return kinds


def _split(kind: Layers, ways: int) -> list[KVCacheGroup]:
    """Deals the layers out to `ways` groups, so that each gets a like share of each page size."""
    names = sorted(kind, key=lambda name: kind[name].spec.page_size_bytes)
    return [KVCacheGroup.from_layers({n: kind[n] for n in names[i::ways]}) for i in range(ways)]


def _most_ways(kind: Layers) -> int:
    """Returns the most groups into which these layers may be split.

    The caches of one layer of latent attention share a block table, so they stay together.
    """
    is_latent = any(_Page.of(layer.spec).head_slots == 1 for layer in kind.values())
    return 1 if is_latent else min(len(kind), _MAX_GROUPS)


def _groupings(layers: Layers) -> Iterator[list[KVCacheGroup]]:
    """Yields the candidate ways to group the layers, those with the fewest groups first."""
    kinds = _kinds(layers)
    if not all(KVCacheGroup.from_layers(kind).sliding_window_reach for kind in kinds):
        # The first candidate is a single group, in which sliding-window layers keep every block.
        unified = dict(layers)
        unify_hybrid_kv_cache_specs(unified)
        yield [KVCacheGroup.from_layers(unified)]
    choices = product(*(range(1, _most_ways(kind) + 1) for kind in kinds))
    for ways in sorted(choices, key=sum):
        if sum(ways) <= max(_MAX_GROUPS, len(kinds)):
            yield [group for each in zip(kinds, ways, strict=True) for group in _split(*each)]


def _addressable_blocks(vllm_config: VllmConfig, groups: list[KVCacheGroup], blocks: int) -> int:
    """Returns `blocks`, lowered to the number that Ascend's attention can address.

    The operator takes a layer's whole K cache as one tensor, and counts its elements in 32 bits.
    """
    specs = [spec for group in groups for spec in group.kv_cache_specs.values()]
    k_elements_per_block = max(
        (s.page_size_bytes // s.num_heads // s.dtype.itemsize for s in specs), default=1
    )
    max_blocks = MAX_CACHE_ELEMENTS // k_elements_per_block
    if blocks <= max_blocks:
        return blocks
    needed = sum(group.max_allocated_blocks_per_request(vllm_config) for group in groups)
    if needed >= max_blocks:  # one block is vLLM's null block
        raise ValueError(
            f"A request of full length needs {needed:,} blocks of the KV cache, but Ascend's "
            f"attention addresses {max_blocks - 1:,} of this model's. Lower --max-model-len, or "
            "raise --tensor-parallel-size."
        )
    logger.info_once(
        "The KV cache has %d blocks, not the %d that would fit in memory: Ascend's attention "
        "addresses no more.",
        max_blocks,
        blocks,
    )
    return max_blocks


class CacheBuilder(DefaultKVCacheConfigBuilder):
    """Plans the KV cache for vLLM, in the layout that this module's docstring describes."""

    def get_kv_cache_groups(
        self, vllm_config: VllmConfig, layer_configs: Layers
    ) -> list[KVCacheGroup]:
        """Returns the grouping in which a request of full length takes the least memory.

        More groups are chosen only where they save at least `_MIN_SAVING`.
        """
        one_group = vllm_config.scheduler_config.disable_hybrid_kv_cache_manager
        if one_group or not layer_configs or can_share_block_table(layer_configs):
            return super().get_kv_cache_groups(vllm_config, layer_configs)

        def bytes_per_request(groups: list[KVCacheGroup]) -> int:
            blocks = sum(group.max_allocated_blocks_per_request(vllm_config) for group in groups)
            return blocks * _bytes_per_block(groups)

        best, *others = _groupings(layer_configs)
        for groups in others:
            if bytes_per_request(groups) < (1 - _MIN_SAVING) * bytes_per_request(best):
                best = groups
        return best

    def get_kv_cache_config_from_groups(
        self, vllm_config: VllmConfig, kv_cache_groups: list[KVCacheGroup], num_blocks: int
    ) -> KVCacheConfig:
        num_blocks = _addressable_blocks(vllm_config, kv_cache_groups, num_blocks)
        empty = super().get_kv_cache_config_from_groups(vllm_config, [], num_blocks)
        config = ZeroedKVCacheConfig.like(empty)  # zeroing.py says why
        config.num_blocks, config.kv_cache_groups = num_blocks, kv_cache_groups
        layout = vllm_config.cache_config.get_resolved_kv_cache_layout()

        # One allocation holds a region for each page, with all its lanes.
        region_starts: dict[_Page, int] = {}
        total_bytes = 0
        for page, lanes in _lanes(kv_cache_groups).items():
            region_starts[page] = total_bytes
            total_bytes += lanes * page.bytes * num_blocks

        # Every group fills each region from its start, so the groups overlap.
        for group in kv_cache_groups:
            next_offsets = dict(region_starts)
            names_by_spec: defaultdict[KVCacheSpec, list[str]] = defaultdict(list)
            for name, spec in group.kv_cache_specs.items():
                names_by_spec[spec].append(name)
            for spec, names in names_by_spec.items():
                page = _Page.of(spec)
                strides = compute_layout_strides(spec, num_blocks, len(names), layout)
                config.kv_cache_tensors.append(
                    KVCacheTensor(
                        size=total_bytes,
                        layers=names,
                        layer_stride=strides[0],
                        block_stride=strides[1],
                        offset=next_offsets[page],
                    )
                )
                next_offsets[page] += len(names) * page.bytes * num_blocks
        return config
