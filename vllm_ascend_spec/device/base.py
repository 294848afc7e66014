"""What a device offers: operators in torch_npu's shapes and layouts, and a runtime."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import Any, Protocol

import torch
from torch import Tensor

NO_WINDOW = 2**31 - 1
LARGEST_TOP_K = 1024
FIXED_MASK_SIZE = 2048
PACKED_HEAD_SIZE = 128  # the only one that the TND layout allows for paged, grouped heads


class SparseMode(IntEnum):
    MASK = 0
    CAUSAL = 3  # aligned bottom right
    BAND = 4


@dataclass(frozen=True, slots=True)
class PagedBatch:
    """Where the keys of one attention call are, and which of them each query sees."""

    layout: str  # "BSND": queries padded to [requests, rows, heads, head]; "TND": packed
    query_lens: list[int]  # on the host; cumulative in TND
    kv_lens: list[int]  # on the host; may overshoot where the mask hides the excess
    block_table: Tensor  # [requests, blocks], int32
    sparse_mode: SparseMode
    mask: Tensor  # True hides. MASK: [requests, 1, rows, keys]; otherwise the fixed triangle
    look_back: int = NO_WINDOW  # BAND: how many earlier tokens a query sees


class Operators(Protocol):
    def pack_weight(self, weight: Tensor) -> Tensor:
        """[outputs, inputs] in the form that `linear` takes."""

    def linear(self, x: Tensor, weight: Tensor, outputs: int, bias: Tensor | None) -> Tensor: ...

    def attention(
        self, query: Tensor, keys: Tensor, values: Tensor, batch: PagedBatch, scale: float
    ) -> Tensor:
        """`keys` and `values` are [blocks, block, kv_heads * head]."""

    def write_kv(
        self, key: Tensor, value: Tensor, keys: Tensor, values: Tensor, slots: Tensor
    ) -> None:
        """Writes [tokens, kv_heads, head] into caches of [blocks, block, kv_heads, head]."""

    def rms_norm(self, x: Tensor, gamma: Tensor, epsilon: float) -> Tensor: ...

    def add_rms_norm(
        self, x: Tensor, residual: Tensor, gamma: Tensor, epsilon: float
    ) -> tuple[Tensor, Tensor]:
        """The norm of the sum, and the sum."""

    def rotary(
        self,
        positions: Tensor,
        query: Tensor,
        key: Tensor,
        cos_sin: Tensor,
        head_size: int,
        interleaved: bool,
    ) -> tuple[Tensor, Tensor]: ...

    def swiglu(self, x: Tensor) -> Tensor: ...

    def top_k_top_p(self, logits: Tensor, top_p: Tensor, top_k: Tensor) -> Tensor:
        """A copy with -inf for what is filtered out."""


class Device(ABC):
    name: str
    torch_type: str
    dispatch_key: str
    dist_backend: str
    visible_devices_variable: str
    ray_resource: str
    runtime_variables: Sequence[str] = ()  # which Ray must hand on to its workers
    graph_sizes: Sequence[int]  # the request counts that get a graph by default
    default_kv_cache_bytes: int | None  # None: size it by profiling
    can_pin_memory: bool
    captures_collectives: bool
    is_synchronous: bool  # an operator's work is done when it returns, so reading back is free
    operators: Operators

    # Attention metadata leaves its host lengths here, for the graph that replays next.
    staged_kv_lens: list[int] = []

    def prepare_process(self, captures_graphs: bool) -> list[str]:
        """Runs before the workers start. Returns what the user should be told."""
        return []

    @abstractmethod
    def claim(self, index: int) -> torch.device:
        """Makes one device this process's own."""

    @abstractmethod
    def start_serving(self, local_workers: int) -> None:
        """Runs in the worker's thread once the weights are loaded."""

    @abstractmethod
    def torch_names(self) -> dict[str, Any]:
        """Replacements for the names under `torch` that vLLM's runner calls."""

    @abstractmethod
    def compute_units(self) -> int: ...

    @abstractmethod
    def description(self) -> str: ...

    def kv_lens_update(self) -> list[dict[str, list[int]]]:
        """The staged lengths, as torch_npu's `NPUGraph.update` takes them."""
        return [{"actual_seq_lengths_kv": self.staged_kv_lens}]
