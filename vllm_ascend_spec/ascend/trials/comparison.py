"""Runs a kernel on the device with inputs from the CPU, and compares results."""

from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor


def assert_same(got: Any, wanted: Any, tolerance: float = 1e-5) -> None:
    """Raises AssertionError unless two results agree, inside lists, tuples and namespaces too."""
    if isinstance(got, Tensor):
        close: dict[str, Any] = (
            {"rtol": tolerance, "atol": tolerance} if got.is_floating_point() else {}
        )
        torch.testing.assert_close(got.cpu(), wanted.cpu(), equal_nan=True, **close)
    elif isinstance(got, SimpleNamespace):
        assert_same(list(vars(got).values()), list(vars(wanted).values()), tolerance)
    elif isinstance(got, list | tuple):
        for mine, other in zip(got, wanted, strict=True):
            assert_same(mine, other, tolerance)
    elif not np.array_equal(got, wanted):
        raise AssertionError(f"{got} is not {wanted}")


class OnDevice:
    """Wraps a kernel so that it runs on `device` but takes CPU tensors.

    A call copies the tensor arguments to the device, with their strides, and back afterwards.
    """

    def __init__(self, function: Any, device: torch.device) -> None:
        self._function = function
        self._device = device

    def __getitem__(self, grid: Any) -> "OnDevice":
        """Supports Triton's launch syntax, `kernel[grid](...)`."""
        return OnDevice(self._function[grid], self._device)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        copies: list[tuple[Tensor, Tensor]] = []

        def move(value: Any) -> Any:
            if isinstance(value, SimpleNamespace):
                return SimpleNamespace(**{name: move(v) for name, v in vars(value).items()})
            if not isinstance(value, Tensor):
                return value
            moved = torch.empty_strided(
                value.shape, value.stride(), dtype=value.dtype, device=self._device
            )
            copies.append((value, moved))
            return moved.copy_(value)

        result = self._function(*map(move, args), **{name: move(v) for name, v in kwargs.items()})
        for original, copy in copies:
            original.copy_(copy)
        return result
