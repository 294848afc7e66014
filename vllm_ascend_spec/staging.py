"""How the runner's small tables reach the device."""

from typing import Any

import torch

from vllm_ascend_spec import device


class StagedBuffer:
    """Host memory, and its copy on the device. The copy is queued and never waited for."""

    def __init__(self, size: Any, dtype: torch.dtype) -> None:
        here = device.current()
        self.cpu = torch.zeros(size, dtype=dtype, device="cpu", pin_memory=here.can_pin_memory)
        self.np = self.cpu.numpy()
        self._copy = torch.zeros(size, dtype=dtype, device=torch.device(here.torch_type))

    def uva(self, n: int | None = None) -> torch.Tensor:
        return self._copy[:n].copy_(self.cpu[:n], non_blocking=True)
