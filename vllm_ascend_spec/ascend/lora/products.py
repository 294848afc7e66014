"""Lays out a layer's adapters for `add_adapters`, and tells it which one each row takes."""

from collections.abc import Sequence
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor
from vllm.config import LoRAConfig
from vllm.lora.layers.base_linear import BaseLinearLayerWithLoRA
from vllm.utils.torch_utils import async_tensor_h2d

from vllm_ascend_spec.ascend.layers.packing import in_place_of
from vllm_ascend_spec.ascend.ops.operators.add_adapters import add_adapters
from vllm_ascend_spec.ascend.ops.operators.linear import pack_weight

NO_ADAPTER = -1


class Factors(tuple[Tensor, ...]):
    """vLLM's tensor for each projection of a fused layer, as views of one matrix for all."""

    matrix: Tensor  # [outputs, inputs]
    packed: Tensor  # On an NPU, it is the matrix itself.

    @classmethod
    def of(cls, matrix: Tensor, views: Sequence[Tensor]) -> Self:
        factors = cls(views)
        factors.matrix, factors.packed = matrix, pack_weight(matrix)
        return factors

    def pack(self) -> None:
        """Runs once vLLM has written an adapter into the views."""
        in_place_of(self.packed, pack_weight(self.matrix))


def fuse_factors(layer: BaseLinearLayerWithLoRA) -> None:
    """Moves a layer's empty adapter slots into one A and one B, which vLLM fills as it would."""
    first = layer.lora_a_stacked[0]
    (adapters, _, rank, inputs), sizes = first.shape, layer.output_slices
    a = first.new_zeros(adapters, len(sizes), rank, inputs)
    # A projection's outputs read only its own columns, and the rest of B stays zero.
    b = first.new_zeros(sum(sizes), adapters, len(sizes), rank)
    own_columns = (rows[:, :, index] for index, rows in enumerate(b.split(list(sizes))))
    layer.lora_a_stacked = Factors.of(a.view(-1, inputs), a.split(1, dim=1))
    layer.lora_b_stacked = Factors.of(
        b.flatten(1), [each.transpose(0, 1)[:, None] for each in own_columns]
    )


class AdapterProducts:
    """Takes the place of vLLM's Punica wrapper, for linear layers that are not fully sharded.

    An adapter is known here by its place among the `max_loras` that are on the device.
    """

    def __init__(
        self, max_tokens: int, max_batches: int, device: torch.device, lora_config: LoRAConfig
    ) -> None:
        self._places = np.arange(lora_config.max_loras, dtype=np.int32)
        # [tokens, adapters]; true wherever an adapter is not the row's own
        self._is_other = torch.ones(max_tokens, len(self._places), device=device).bool()
        # [slots, adapters]; the same for each request, and what the host has last uploaded of it
        self._by_slot = self._is_other[:1].repeat(max_batches, 1)
        self._uploaded = np.full(max_batches, NO_ADAPTER)

    def assign_rows(self, places: np.ndarray) -> None:
        """Takes [tokens] of each row's adapter, for an eager step."""
        is_other = places[:, None] != self._places
        async_tensor_h2d(is_other, out=self._is_other[: len(places)])

    def assign_requests(self, slots: np.ndarray, places: np.ndarray) -> None:
        """Takes each request's adapter, for a step on graphs. A steady step uploads nothing."""
        if (self._uploaded[slots] != places).any():
            self._uploaded[slots] = places
            async_tensor_h2d(self._uploaded[:, None] != self._places, out=self._by_slot)

    def spread_over(self, row_slots: Tensor) -> None:
        """Gives each row its request's adapter, on the device. The inputs graph holds this."""
        torch.index_select(self._by_slot, 0, row_slots, out=self._is_other[: len(row_slots)])

    def add_lora_linear(self, y: Tensor, x: Tensor, a: Factors, b: Factors, *_: Any) -> Tensor:
        """Adds each row's adapter to `y` [tokens, outputs]. vLLM has folded the scale into B."""
        rank = len(a.matrix) // len(self._places)  # of all the layer's projections together
        add_adapters(y, x, a.packed, b.packed, self._is_other[: len(x)], rank)
        return y
