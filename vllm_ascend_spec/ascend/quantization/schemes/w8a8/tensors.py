"""Loads an int8 weight and the tensors beside it.

Each scale, offset or bias becomes a float32 column with one value for every output, whatever its
shape in the checkpoint. vLLM can then shard and fuse it exactly as it does the weight's rows.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from vllm_ascend_spec.ascend.layers import MAY_BE_ABSENT
from vllm_ascend_spec.ascend.limits import MAX_INT8_COLUMNS
from vllm_ascend_spec.ascend.quantization.schemes.base import QuantScheme

Loader = Callable[..., Any]
# compressed-tensors' names -> ModelSlim's.
_SYNONYMS = {"weight_zero_point": "weight_offset", "input_zero_point": "input_offset"}


class Int8Tensors:
    """Creates the parameters of one int8 projection, and checks them once they are loaded."""

    def __init__(self, scheme: QuantScheme, name: str, stem: str = "") -> None:
        """`name` names the layer in error messages, and `stem` prefixes its parameters' names."""
        self._scheme = scheme
        self._name = name
        self._stem = stem
        self._was_read = False  # It stays false under --load-format dummy.

    def create(
        self, layer: nn.Module, shape: tuple[int, ...], unsplit_outputs: int, load: Loader
    ) -> None:
        """Registers the weight and its columns on the layer.

        `shape` is [..., outputs, inputs] on this rank. A value that a checkpoint saves once for
        the whole tensor is repeated `unsplit_outputs` times before vLLM's `load` shards it.
        """
        if max(shape[-2:]) > MAX_INT8_COLUMNS:
            raise ValueError(
                f"{self._name} has {shape[-2]:,} outputs and {shape[-1]:,} inputs a rank, but "
                f"Ascend's int8 product takes {MAX_INT8_COLUMNS:,}. Raise --tensor-parallel-size."
            )

        def add(name: str, data: Tensor, convert: Callable[[Tensor], Tensor]) -> Any:
            def loader(param: Tensor, loaded_weight: Tensor, *args: Any, **kwargs: Any) -> Any:
                self._was_read = True
                return load(param, convert(loaded_weight), *args, **kwargs)

            param: Any = nn.Parameter(data, requires_grad=False)
            param.weight_loader = loader
            param.output_dim = 0
            layer.register_parameter(self._stem + name, param)
            return param

        stored_shape = (*shape[:-2], shape[-2] // self._scheme.outputs_per_row, shape[-1])
        weight = add("weight", torch.empty(stored_shape, dtype=torch.int8), self._require_int8)
        weight.input_dim = 1
        for name in self._scheme.required + self._scheme.optional:
            # The NaN lets `take` find the parts of a required column that nothing loaded.
            absent = torch.nan if name in self._scheme.required else 0
            column = torch.full((*shape[:-1], 1), absent, dtype=torch.float32)
            param = add(name, column, partial(_as_column, name, unsplit_outputs))
            param.quant_method = "channel"
            if name in self._scheme.optional:
                setattr(param, MAY_BE_ABSENT, True)

    def _require_int8(self, weight: Tensor) -> Tensor:
        if weight.dtype != torch.int8:
            raise ValueError(
                f"The checkpoint's quantization says that {self._name} is int8, but its weight is "
                f"{weight.dtype}. Label it FLOAT, or add it to compressed-tensors' `ignore`."
            )
        return weight

    def take(self, layer: nn.Module) -> dict[str, Tensor]:
        """Removes the columns from the layer, and returns them on the CPU by ModelSlim's names.

        Each is [..., outputs], except a static scheme's input scale and offset, which are [..., 1].
        """
        columns = {}
        for name in self._scheme.required + self._scheme.optional:
            column = getattr(layer, self._stem + name).data[..., 0].cpu()
            delattr(layer, self._stem + name)
            self._require(column.isfinite().all(), f"lacks some of {name}, or it is not finite")
            columns[_SYNONYMS.get(name, name)] = column
        if self._was_read:
            self._require(
                not columns["weight_offset"].any(), "has asymmetric weights: a weight_offset"
            )
        for name in ("input_scale", "input_offset") if self._scheme.is_static else ():
            first = columns[name][..., :1]
            if self._was_read:
                alike = (columns[name] == first).all()
                self._require(alike, f"is fused from layers with one input, but unlike {name}s")
                self._require(name != "input_scale" or first.gt(0).all(), "has an input_scale of 0")
            columns[name] = first
        if "deq_scale" in self._scheme.required:
            columns["weight_scale"] = columns["deq_scale"] / columns["input_scale"]
        return columns

    def _require(self, holds: Tensor | bool, problem: str) -> None:
        if not holds:
            raise ValueError(
                f"In the checkpoint, {self._name} {problem}. Download it again, or quantize it "
                "again as docs/quantization.md describes."
            )


def _as_column(name: str, outputs: int, values: Tensor) -> Tensor:
    if name == "deq_scale" and values.dtype == torch.int64:
        # For a float16 model, ModelSlim saves the bits of a float32 in an int64.
        values = values.int().view(torch.float32)
    column = values.float().reshape(-1, 1)
    return column.expand(outputs, 1) if len(column) == 1 else column


def offset_bias(weight: Tensor, offset: Tensor) -> Tensor:
    """Returns the int32 bias [..., outputs] that cancels the input offset's share of each sum."""
    if not offset.any():
        return torch.zeros(weight.shape[:-1], dtype=torch.int32, device="cpu")
    return -offset.int() * weight.cpu().sum(dim=-1, dtype=torch.int32)
