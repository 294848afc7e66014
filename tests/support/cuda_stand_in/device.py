"""Everything that is put in a GPU's place, apart from attention.

| On CUDA | Here |
|---|---|
| Streams, events and graphs | Those of our emulator. A capture refuses a read of a device value. |
| The runner's Triton kernels | Their torch fallbacks, which tests/parity holds to the kernels |
| Those of the samplers, and of a lookup beside a drafter | The same, in Triton's interpreter |
| The kernels of experts, and two that DFlash calls | Our operators, and formulas |
| An assertion on an embedding's token id | torch's own IndexError |
"""

import warnings
from contextlib import nullcontext
from functools import cache
from types import SimpleNamespace

import torch
import triton.language as tl
from vllm import _custom_ops
from vllm.model_executor.custom_op import CustomOp, PluggableLayer
from vllm.model_executor.layers.rotary_embedding import RotaryEmbedding
from vllm.triton_utils.dispatcher import register_kernels
from vllm.v1.worker import gpu_worker
from vllm.v1.worker.gpu.spec_decode import rejection_sampler_utils

from vllm_ascend_spec import upstream
from vllm_ascend_spec.ascend import runtime, worker
from vllm_ascend_spec.ascend.layers.experts import Experts, ExpertsRunner
from vllm_ascend_spec.ascend.ops.choice import Kernels
from vllm_ascend_spec.ascend.ops.fallbacks.block_tables import TensorBlockTables
from vllm_ascend_spec.ascend.ops.fallbacks.fallback import RUNNER
from vllm_ascend_spec.ascend.ops.fallbacks.table import FALLBACKS
from vllm_ascend_spec.speculation.config import spec_config

MEMORY = 2**28  # bytes, all free at any time, so that a KV cache of the default size is small


class UnknownWorker(gpu_worker.Worker):
    pass


class _TorchWithOneDevice:
    """`torch`, for code that names its device "cuda"."""

    def __getattr__(self, name):
        return getattr(torch, name)

    def device(self, name):
        return runtime.current().claim(0)


def _rms_norm(output, x, weight, epsilon):
    if weight.dim() == 2:  # a row for each of the first dimension's layers
        weight = weight.view(len(weight), *[1] * (x.dim() - 2), -1)
    output.copy_(torch.nn.functional.rms_norm(x, x.shape[-1:], eps=epsilon) * weight)


def _rotary_embedding(positions, query, key, head_size, cos_sin, is_neox):
    assert key is None
    arguments = (head_size, cos_sin.shape[1], cos_sin, is_neox)
    query.copy_(RotaryEmbedding.forward_static(positions, query, None, *arguments)[0])


def _replace_runtime():
    memory = {
        "accelerator.get_memory_info": lambda device=None: (MEMORY, MEMORY),
        "accelerator.memory_reserved": lambda device=None: 0,
        "accelerator.device_count": lambda: 8,
        "accelerator.set_device_index": lambda device: None,
    }
    upstream.redirect_torch(runtime.current().torch_names() | memory)
    upstream.replace_graph_capture(worker._on_capture_stream)
    # vLLM asks for its allocator on any platform that is not CUDA's.
    allocator = SimpleNamespace(use_memory_pool=lambda tag: nullcontext())
    gpu_worker.get_mem_allocator_instance = lambda: allocator


def _interpreted(config):
    """Returns how the names start of the kernels whose fallbacks would not do."""
    names = ("sample.gumbel.gumbel_sample",)  # Only vLLM's speculators pass some of its parameters.
    spec = config.speculative_config
    if spec and (spec_config(config).with_lookup or spec.enable_adaptive_verification):
        names += ("spec_decode.suffix.",)  # Their fallbacks report a match in another form.
    return names


def _replace_kernels(interpreted):
    replaced = {name: each for name, each in FALLBACKS.items() if not name.startswith(interpreted)}
    with warnings.catch_warnings(action="ignore", category=FutureWarning):
        register_kernels({RUNNER + n: each.under(Kernels.CPP) for n, each in replaced.items()})
    upstream.replace_block_tables(TensorBlockTables)
    upstream.uncompile_embedding_mask()
    rejection_sampler_utils.tldevice = SimpleNamespace(log1p=lambda x: tl.log(1 + x))
    _custom_ops.rms_norm, _custom_ops.rotary_embedding = _rms_norm, _rotary_embedding
    CustomOp.register_oot(Experts, name="UnquantizedFusedMoEMethod")
    PluggableLayer.register_oot(ExpertsRunner, name="MoERunner")


@cache
def _replace_device(interpreted):
    _replace_runtime()
    _replace_kernels(interpreted)


@cache
def install():
    """Lets vLLM's worker run its own `init_device`, which takes no device but CUDA."""
    original = gpu_worker.Worker.init_device

    def init_device(self):
        _replace_device(_interpreted(self.vllm_config))
        with (
            upstream.temporarily(self.device_config, device_type="cuda"),
            upstream.temporarily(gpu_worker, torch=_TorchWithOneDevice()),
        ):
            original(self)

    gpu_worker.Worker.init_device = init_device
