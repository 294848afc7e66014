"""The `Kernel` class, which holds the bodies of one computation and picks among them."""

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from typing import Any

import torch

from vllm_ascend_spec.ascend import runtime
from vllm_ascend_spec.ascend.ops import choice
from vllm_ascend_spec.ascend.ops.choice import Kernels

Body = Callable[..., Any]


@dataclass
class Kernel:
    """A definition in plain torch, and any faster bodies, which all take the same arguments."""

    formula: Body
    _: KW_ONLY
    on_npu: Body | None = None  # calls torch_npu
    in_triton: Body | None = None  # imports its Triton kernels when called, as Triton may be absent
    on_cpu: Body | None = None  # calls C++ in csrc/, for the CPU back end
    # The name under which start-up tries the Triton body. Kernels that share it fall back together.
    title: str = ""

    def body_for(self, kernels: Kernels) -> Body:
        """Returns the body that this process's device runs with these kernels."""
        if self.on_npu and runtime.current().name != "host":
            return self.on_npu
        if self.in_triton and kernels is Kernels.TRITON:
            return self.in_triton
        if self.on_cpu and kernels is Kernels.CPP:
            return self.on_cpu
        return self.formula

    def body_on(self, device: torch.device) -> Body:
        """Returns the body for tensors on `device`, with the kernels in use."""
        # Tensors that are not on our device belong to a reference run, which uses the definition.
        if device.type != runtime.current().torch_type:
            return self.formula
        return self.body_for(choice.for_kernel(self.title))
