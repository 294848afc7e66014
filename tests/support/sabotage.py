"""Makes one Triton kernel fail in the interpreter, and notes which kernels are launched."""

import os

import torch
from vllm.distributed import get_world_group

from vllm_ascend_spec.ascend.runtime.emulator import audit
from vllm_ascend_spec.ascend.worker import AscendWorker

VARIABLE = "SABOTAGE"  # It holds the kernel's function, the fault, and optionally the only rank.
FAULTS = {"compile": "did not compile or run", "numbers": "gave wrong numbers"}
launched = set()


def spoiling(launch, function, fault):
    """Returns a replacement for the interpreter's `GridExecutor.__call__`."""

    def call(self, *args, **kwargs):
        launched.add(f"{self.fn.__module__}.{self.fn.__name__}")
        if not f".{self.fn.__module__}.{self.fn.__name__}".endswith(f".{function}"):
            return launch(self, *args, **kwargs)
        if fault == "compile":
            raise RuntimeError("Failed to run BiShengHIR pipeline")
        tensors = [t for t in (*args, *kwargs.values()) if torch.is_tensor(t)]
        before = [t.clone() for t in tensors]
        launch(self, *args, **kwargs)
        with audit.unobserved():
            for tensor, old in zip(tensors, before, strict=True):
                # Lowering an index keeps the next kernel's reads inside its tensors.
                wrong = tensor * 0.9 if tensor.is_floating_point() else tensor - (tensor > 0).int()
                tensor.copy_(wrong.where(tensor != old, tensor))

    return call


class Worker(AscendWorker):
    def _run_trials(self):
        from triton.runtime.interpreter import GridExecutor

        function, fault, *rank = os.environ.get(VARIABLE, "none none").split()
        if rank and int(*rank) != get_world_group().rank:
            function = "none"
        GridExecutor.__call__ = spoiling(GridExecutor.__call__, function, fault)
        super()._run_trials()
        self.tried = set(launched)
        launched.clear()
