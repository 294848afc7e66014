"""Stubs for what needs CANN, so that vllm-ascend's own code imports on a CPU. Nothing computes."""

import sys
from importlib.machinery import ModuleSpec
from unittest.mock import MagicMock

import torch

_MODULES = (
    "torch_npu",
    "acl",
    "fla_npu",
    "triton.language.extra.cann",
    "vllm_ascend.vllm_ascend_C",
)


class _Stubs:
    def find_spec(self, name, path=None, target=None):
        if any(name == top or name.startswith(f"{top}.") for top in _MODULES):
            return ModuleSpec(name, self, is_package=True)

    def create_module(self, spec):
        return MagicMock(__name__=spec.name, __path__=[], __spec__=spec)

    def exec_module(self, module):
        pass


def stub():
    sys.meta_path.insert(0, _Stubs())
    torch.utils.rename_privateuse1_backend("npu")
    npu = MagicMock(__name__="torch.npu", NPUGraph=object, Stream=MagicMock, Event=MagicMock)
    npu.is_available.return_value = npu.is_initialized.return_value = False
    npu.device_count.return_value = 16
    torch.npu = sys.modules["torch.npu"] = npu
    torch.distributed.is_hccl_available = lambda: False
