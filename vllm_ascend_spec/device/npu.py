"""The Ascend NPU: the seam's operators and runtime, forwarded to torch_npu."""

import os
from contextlib import AbstractContextManager
from typing import Any, cast

import torch
from torch import Tensor

from vllm_ascend_spec.device import current, npu_process
from vllm_ascend_spec.device.base import NO_WINDOW, Device, Operators, PagedBatch, SparseMode

# vLLM calls these under the left name; torch_npu has them under `torch.npu`.
RUNTIME_NAMES = {
    "cuda.Event": "Event",
    "cuda.Stream": "Stream",
    "cuda.current_stream": "current_stream",
    "cuda.set_stream": "set_stream",
    "cuda.stream": "stream",
    "cuda.graph_pool_handle": "graph_pool_handle",
    "accelerator.empty_cache": "empty_cache",
    "accelerator.get_memory_info": "mem_get_info",
    "accelerator.memory_reserved": "memory_reserved",
    "accelerator.memory_stats": "memory_stats",
    "accelerator.reset_peak_memory_stats": "reset_peak_memory_stats",
}


class NpuOperators:
    def pack_weight(self, weight: Tensor) -> Tensor:
        return weight

    def linear(self, x: Tensor, weight: Tensor, outputs: int, bias: Tensor | None) -> Tensor:
        return torch.nn.functional.linear(x, weight, bias)

    def attention(
        self, query: Tensor, keys: Tensor, values: Tensor, batch: PagedBatch, scale: float
    ) -> Tensor:
        output, _ = torch.ops.npu.npu_fused_infer_attention_score(
            query,
            keys,
            values,
            atten_mask=batch.mask,
            actual_seq_lengths=batch.query_lens,
            actual_seq_lengths_kv=batch.kv_lens,
            block_table=batch.block_table,
            num_heads=query.shape[-2],
            num_key_value_heads=keys.shape[-1] // query.shape[-1],
            scale=scale,
            pre_tokens=batch.look_back,
            next_tokens=0 if batch.sparse_mode == SparseMode.BAND else NO_WINDOW,
            input_layout=batch.layout,
            sparse_mode=int(batch.sparse_mode),
            block_size=keys.shape[1],
        )
        return output

    def write_kv(
        self, key: Tensor, value: Tensor, keys: Tensor, values: Tensor, slots: Tensor
    ) -> None:
        # The default mode would write Huawei's tiled NZ format.
        torch.ops.npu.npu_scatter_pa_kv_cache(key, value, keys, values, slots, cache_mode="Norm")

    def rms_norm(self, x: Tensor, gamma: Tensor, epsilon: float) -> Tensor:
        return torch.ops.npu.npu_rms_norm(x, gamma, epsilon)[0]

    def add_rms_norm(
        self, x: Tensor, residual: Tensor, gamma: Tensor, epsilon: float
    ) -> tuple[Tensor, Tensor]:
        normed, _, total = torch.ops.npu.npu_add_rms_norm(x, residual, gamma, epsilon)
        return normed, total

    def rotary(
        self,
        positions: Tensor,
        query: Tensor,
        key: Tensor,
        cos_sin: Tensor,
        head_size: int,
        interleaved: bool,
    ) -> tuple[Tensor, Tensor]:
        # The documents allow strided inputs, but only contiguous ones are known to work.
        return torch.ops.npu.npu_mrope(
            *(positions, query.contiguous(), key.contiguous(), cos_sin, head_size),
            mrope_section=[0, 0, 0],
            rotary_mode="interleave" if interleaved else "half",  # the page's spelling raises
        )

    def swiglu(self, x: Tensor) -> Tensor:
        return torch.ops.npu.npu_swiglu(x)

    def top_k_top_p(self, logits: Tensor, top_p: Tensor, top_k: Tensor) -> Tensor:
        return torch.ops.npu.npu_top_k_top_p(logits, top_p, top_k)


def require_operator_package(operators: Operators, where: torch.device) -> None:
    """Without it torch-npu loads, and fails at its first operator, minutes into a start."""
    row = torch.ones(1, 32, dtype=torch.float16).to(where)
    try:
        operators.rms_norm(row, row[0], 1e-6).cpu()  # the copy waits for a queued failure
    except RuntimeError as error:
        raise RuntimeError(
            "The NPU cannot run an operator. CANN's operators are a package of their own for each "
            "chip, such as Ascend-cann-910b-ops for an A2: install the one for your chip and "
            f"CANN's version, and source set_env.sh again. torch-npu said: {error}"
        ) from error


class NpuDevice(Device):
    name = "npu"
    torch_type = "npu"
    dispatch_key = "PrivateUse1"
    dist_backend = "hccl"
    visible_devices_variable = "ASCEND_RT_VISIBLE_DEVICES"
    ray_resource = "NPU"
    runtime_variables = npu_process.VARIABLES
    graph_sizes = (1, 2, 4, 8, 16, 32, 64)
    default_kv_cache_bytes = None
    can_pin_memory = True
    captures_collectives = True
    is_synchronous = False

    def __init__(self) -> None:
        try:
            import torch_npu
        except (ImportError, OSError, RuntimeError) as error:
            raise RuntimeError(
                f"torch-npu does not load: {error}\nIt needs CANN's set_env.sh sourced and a CPU "
                "build of torch. `vllm-ascend-spec check` says which is missing."
            ) from error
        self._npu = torch_npu.npu
        self.operators = NpuOperators()

    def prepare_process(self, captures_graphs: bool) -> list[str]:
        return list(npu_process.prepare(os.environ, captures_graphs, self._npu.is_initialized()))

    def claim(self, index: int) -> torch.device:
        if index >= self._npu.device_count():
            raise ValueError(
                f"This worker needs NPU {index}, but {self._npu.device_count()} are visible. "
                f"Lower the parallel sizes, or add devices to {self.visible_devices_variable}."
            )
        device = torch.device("npu", index)
        self._npu.set_device(device)
        require_operator_package(self.operators, device)
        return device

    def start_serving(self, local_workers: int) -> None:
        self._npu.empty_cache()

    def torch_names(self) -> dict[str, Any]:
        names = {theirs: getattr(self._npu, ours) for theirs, ours in RUNTIME_NAMES.items()}
        return names | {"cuda.CUDAGraph": _Graph, "cuda.graph": _Graph.capture}

    def compute_units(self) -> int:
        return self._npu.get_device_properties(self._npu.current_device()).vector_core_num

    def cann_version(self) -> str:
        return self._npu.utils.get_cann_version()

    def description(self) -> str:
        return f"NPU ({self._npu.get_device_name(self._npu.current_device())})"


class _Graph:
    """An ACL graph whose attention calls take the step's host lengths before each replay."""

    def __init__(self) -> None:
        self._device = cast(NpuDevice, current())
        self._npu = self._device._npu
        self._graph = self._npu.NPUGraph()

    def capture(self, pool: Any = None, stream: Any = None) -> AbstractContextManager[None]:
        return self._npu.graph(self._graph, pool, stream, auto_dispatch_capture=True)

    def replay(self) -> None:
        recorder = self._graph.graph_dispatch_mode
        if recorder.graph_dispatch_records:
            # The previous replay may still be reading the lengths. The device waits, not the host.
            recorder.update_stream.wait_stream(self._npu.current_stream())
            self._graph.update(cpu_update_input=self._device.kv_lens_update())
        self._graph.replay()
