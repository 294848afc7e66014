"""The vLLM platform of our own device: an NPU, or the CPU back end."""

from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from vllm.platforms.interface import Platform, PlatformEnum

from vllm_ascend_spec import environment, upstream
from vllm_ascend_spec.ascend import runtime
from vllm_ascend_spec.upstream import releases

if TYPE_CHECKING:
    from vllm.config import VllmConfig
    from vllm.utils.argparse_utils import FlexibleArgumentParser

_DEVICE = runtime.current()


class AscendPlatform(Platform):
    """Describes the device to vLLM, and names our worker, attention and communicator.

    vLLM imports this module while vLLM is itself half imported, so each method imports what it
    needs when it is called.
    """

    _enum = PlatformEnum.OOT
    device_name = device_type = _DEVICE.torch_type
    dispatch_key = _DEVICE.dispatch_key
    dist_backend = _DEVICE.dist_backend
    device_control_env_var = _DEVICE.visible_devices_variable
    ray_device_key = _DEVICE.ray_resource
    ray_noset_device_env_vars = [
        "RAY_EXPERIMENTAL_NOSET_ASCEND_RT_VISIBLE_DEVICES",
        "RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES",
    ]
    additional_env_vars = [*environment.NAMES, *_DEVICE.runtime_variables]
    simple_compile_backend = "eager"

    @classmethod
    def pre_register_and_update(cls, parser: "FlexibleArgumentParser | None" = None) -> None:
        from vllm_ascend_spec.speculation.settings.parsing import json_argument

        if parser is not None:
            read = partial(json_argument, source="--speculative-config")
            upstream.read_flag_with(parser, "speculative_config", read)

    @classmethod
    def apply_config_platform_defaults(cls, vllm_config: "VllmConfig") -> None:
        """Turns torch.compile off, and sets the graph sizes, the KV cache layout and the worker."""
        from vllm.config import CompilationMode, CUDAGraphMode

        from vllm_ascend_spec.ascend.attention.paged.backend import PagedBackend
        from vllm_ascend_spec.ascend.attention.table import kind_of

        compilation = vllm_config.compilation_config
        parallel = vllm_config.parallel_config
        if not releases.is_unset(compilation.mode) and compilation.mode != CompilationMode.NONE:
            raise ValueError(
                "vllm-ascend-spec cannot use torch.compile. Drop the compilation mode."
            )
        compilation.mode = CompilationMode.NONE
        compilation.cudagraph_specialize_lora = False  # One graph serves any mix of adapters.
        if "none" not in compilation.custom_ops and "all" not in compilation.custom_ops:
            compilation.custom_ops.append("all")
        if compilation.cudagraph_mode != CUDAGraphMode.NONE:
            compilation.cudagraph_mode = CUDAGraphMode.FULL_DECODE_ONLY
            sizes = (
                compilation.decode_cudagraph_capture_request_sizes,
                compilation.max_decode_cudagraph_capture_requests,
                compilation.cudagraph_capture_sizes,
                compilation.max_cudagraph_capture_size,
            )
            if all(size is None for size in sizes):
                max_requests = vllm_config.scheduler_config.max_num_seqs
                defaults = sorted({min(size, max_requests) for size in _DEVICE.graph_sizes})
                compilation.decode_cudagraph_capture_request_sizes = defaults
        if not vllm_config.cache_config.user_specified_block_size:
            vllm_config.cache_config.block_size = 128
        if vllm_config.model_config is not None:
            kind_of(vllm_config.model_config).apply_defaults(vllm_config)
        # vLLM would not choose this layout if a drafter's pages differ in size from the target's.
        # See attention/paged/cache_groups.py.
        (layout,) = PagedBackend.supported_kv_cache_layouts()
        vllm_config.cache_config.kv_cache_layout = layout.name
        if parallel.worker_cls == "auto":
            parallel.worker_cls = "vllm_ascend_spec.ascend.worker.AscendWorker"
        parallel.disable_custom_all_reduce = True

    @classmethod
    def check_and_update_config(cls, vllm_config: "VllmConfig") -> None:
        from vllm_ascend_spec.ascend import refusals

        if vllm_config.model_config is not None:
            refusals.check(vllm_config)

    @classmethod
    def get_attn_backend_cls(cls, *args: Any, **kwargs: Any) -> str:
        return "vllm_ascend_spec.ascend.attention.paged.backend.PagedBackend"

    @classmethod
    def get_punica_wrapper(cls) -> str:
        return "vllm_ascend_spec.ascend.lora.products.AdapterProducts"

    @classmethod
    def get_device_communicator_cls(cls) -> str:
        return "vllm_ascend_spec.ascend.communicator.Communicator"

    @classmethod
    def get_kv_cache_config_builder_cls(cls, vllm_config: "VllmConfig") -> str:
        return "vllm_ascend_spec.ascend.attention.paged.cache_groups.CacheBuilder"

    @classmethod
    def support_hybrid_kv_cache(cls) -> bool:
        return True

    @classmethod
    def get_decode_cudagraph_capture_grid(cls, max_requests: int) -> list[int]:
        return sorted({min(size, max_requests) for size in _DEVICE.graph_sizes})

    @classmethod
    def support_static_graph_mode(cls) -> bool:
        return True

    @classmethod
    def import_kernels(cls) -> None:
        """Imports nothing, because vLLM's compiled kernels are for CUDA."""

    @classmethod
    def get_device_name(cls, device_id: int = 0) -> str:
        # Asking the NPU would start its runtime in a process that is about to fork.
        return _DEVICE.name

    @classmethod
    def num_compute_units(cls, device_id: int = 0) -> int:
        return _DEVICE.compute_units()

    @classmethod
    def get_current_memory_usage(cls, device: "torch.types.Device" = None) -> float:
        return torch.accelerator.memory_reserved(device)

    @classmethod
    def is_pin_memory_available(cls) -> bool:
        return _DEVICE.can_pin_memory

    @classmethod
    def set_device(cls, device: torch.device | int) -> None:
        # A KV connector passes an index, from each of its threads.
        _DEVICE.bind_thread(device if isinstance(device, int) else device.index or 0)

    @classmethod
    def manual_seed_all(cls, seed: int) -> None:
        torch.manual_seed(seed)

    @classmethod
    def check_if_supports_dtype(cls, dtype: torch.dtype) -> None:
        """Does nothing, because refusals.py has already checked the dtype."""

    def is_sleep_mode_available(self) -> bool:
        return True

    # The worker redirects these `torch.cuda` names to our device.

    def current_stream(self) -> Any:
        return torch.cuda.current_stream()

    def graph_pool_handle(self) -> Any:
        return torch.cuda.graph_pool_handle()
