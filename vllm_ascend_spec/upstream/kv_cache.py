"""Patches vLLM's plan of the KV cache."""

from dataclasses import fields
from typing import Self

from vllm.v1.kv_cache_interface import KVCacheConfig


class ZeroedKVCacheConfig(KVCacheConfig):
    """A plan under which the scheduler has each block zeroed as it is allocated.

    A platform cannot ask for that: vLLM 0.36 overwrites `needs_kv_cache_zeroing` in a builder's
    plan. It derives the field from the property below, which it reads for nothing else.
    """

    has_mixed_precision_kv_cache = True

    @classmethod
    def like(cls, config: KVCacheConfig) -> Self:
        return cls(**{each.name: getattr(config, each.name) for each in fields(cls) if each.init})
