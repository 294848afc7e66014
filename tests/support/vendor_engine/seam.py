"""Stands for Huawei's packages. What is not listed here raises, and names itself."""

import builtins
import sys
from enum import IntEnum
from functools import cache
from importlib.machinery import ModuleSpec
from types import ModuleType, SimpleNamespace

import torch

from tests.support.vendor_engine import collectives, graphs, runtime, triton_dialect
from vllm_ascend_spec import upstream
from vllm_ascend_spec.ascend.runtime.emulator import audit, memory
from vllm_ascend_spec.ascend.runtime.emulator.streams import nothing


class Format(IntEnum):
    ND = 2
    FRACTAL_NZ = 29


def _missing(name):
    """Returns a function that can be imported, and that raises when it is called."""

    def missing(*args, **kwargs):
        raise NotImplementedError(f"Nothing stands for {name} on a CPU.")

    return missing


def _module(name, /, **attributes):
    module = sys.modules[name] = ModuleType(name)
    vars(module).update(attributes, __path__=[], __spec__=ModuleSpec(name, None, is_package=True))
    parent, _, child = name.rpartition(".")
    if parent:
        setattr(sys.modules.get(parent) or _module(parent), child, module)
    return module


def _formulas(table):
    from tests.support.vendor_engine import operators  # late, since it may import vLLM

    return getattr(operators, table)


def _serve_operators(module, table, prefixes):
    """Gives `module` the table's operators. Others with these prefixes raise when called."""

    def find(name):
        full_name = f"{module.__name__}.{name}"
        if name.startswith("__"):
            raise AttributeError(full_name)
        if formula := _formulas(table).get(name):
            setattr(module, name, graphs.operator(name, formula))
        elif name.startswith(prefixes):
            setattr(module, name, _missing(full_name))
        else:
            raise AttributeError(f"Nothing stands for {full_name} on a CPU.")
        return getattr(module, name)

    module.__getattr__ = find


def _stand_for_torch_npu():
    # A format says how an NPU lays a tensor out, and changes no value.
    torch_npu = _module(
        "torch_npu",
        __version__=torch.__version__,
        Format=Format,
        npu_format_cast=lambda tensor, *args, **kwargs: tensor,
        get_npu_format=lambda tensor: Format.ND,
        # The numbers of dtypes that torch lacks.
        hifloat8=290,
        float8_e8m0fnu=293,
        float4_e2m1fn_x2=296,
    )
    torch.ops.npu._npu_format_cast = torch_npu.npu_format_cast
    _serve_operators(torch_npu, "TORCH_NPU", ("npu_", "_npu_"))
    torch.npu = sys.modules["torch.npu"] = _module("torch_npu.npu", **runtime.NPU)
    _module("torch_npu.npu.memory", NPUPluggableAllocator=_missing("NPUPluggableAllocator"))
    _module("torch_npu._C", _weak_ref_tensor=memory.weak_ref)
    hccl = type("ProcessGroupHCCL", (), {"Options": SimpleNamespace})
    _module("torch_npu._C._distributed_c10d", ProcessGroupHCCL=hccl)
    _module("torch_npu._inductor")
    _module("torch_npu.op_plugin.atb._atb_ops", _register_atb_extensions=nothing)
    _module("torch_npu.profiler.dynamic_profile")
    upstream.redirect_torch(runtime.TORCH)


@cache  # which keeps the library, and so its operators, alive
def _multiply_into_a_wider_type():
    """torch has `mm(..., out_dtype=)` only for accelerators."""
    library = torch.library.Library("aten", "IMPL")
    library.impl("mm.dtype", lambda a, b, dtype: a.to(dtype) @ b.to(dtype), "CPU")
    return library


def _stand_for_its_extension():
    sys.modules["vllm_ascend.vllm_ascend_C"] = ModuleType("vllm_ascend.vllm_ascend_C")
    # vllm-ascend asks which operators its build has, so an unknown one must be an AttributeError.
    torch.ops._C_ascend = ModuleType("torch.ops._C_ascend")
    _serve_operators(torch.ops._C_ascend, "C_ASCEND", ())


def _stand_for_other_packages():
    _serve_operators(_module("fla_npu.ops.ascendc"), "FLA", ("causal_", "chunk_", "recurrent_"))
    _module("acl.rt", memcpy=_missing("acl.rt.memcpy"))
    _module("mooncake.engine", TransferEngine=_missing("mooncake.engine.TransferEngine"))
    _module("triton.language.extra.cann.extension", **triton_dialect.EXTENSION)
    sys.modules["vllm.cumem_allocator"] = None  # PyPI's build of it needs CUDA's driver.


class _Transparent:
    """An operator of `torch.ops.vllm` that calls its Python directly.

    Through torch's dispatcher, a capture would record it as one call, and each replay would run its
    Python again. An NPU records the launches inside it.
    """

    def __init__(self, packet, body):
        self._packet, self._body = packet, body

    def __call__(self, *args, **kwargs):
        return self._body(*args, **kwargs)

    def __getattr__(self, name):
        return getattr(self._packet, name)


def _see_through_python_operators():
    register = torch.library.Library.impl

    def impl(library, name, body, *args, **kwargs):
        register(library, name, body, *args, **kwargs)
        if library.ns == "vllm" and kwargs.get("dispatch_key") == "CPU":
            setattr(torch.ops.vllm, name, _Transparent(getattr(torch.ops.vllm, name), body))

    torch.library.Library.impl = impl


@cache
def install():
    builtins.__NPU__ = audit.Place.DEVICE
    _stand_for_torch_npu()
    _multiply_into_a_wider_type()
    _stand_for_its_extension()
    _stand_for_other_packages()
    _see_through_python_operators()
    triton_dialect.install()
    collectives.install()
