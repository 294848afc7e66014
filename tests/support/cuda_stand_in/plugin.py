"""The platform. vLLM imports this while it is itself half imported."""

import torch
from vllm.platforms.interface import Platform, PlatformEnum

from vllm_ascend_spec.ascend.runtime.emulator.audit import Place


class CudaStandIn(Platform):
    _enum = PlatformEnum.OOT  # vLLM's layers then run their torch definitions.
    device_name = device_type = Place.DEVICE
    dispatch_key = "CPU"
    dist_backend = "gloo"
    simple_compile_backend = "eager"

    @classmethod
    def apply_config_platform_defaults(cls, vllm_config):
        from vllm.config import CompilationMode, CUDAGraphMode

        compilation = vllm_config.compilation_config
        compilation.mode = CompilationMode.NONE
        if compilation.cudagraph_mode != CUDAGraphMode.NONE:
            compilation.cudagraph_mode = CUDAGraphMode.FULL_DECODE_ONLY
        vllm_config.kernel_config.enable_jit_warmup = False  # There is nothing to compile.
        vllm_config.parallel_config.disable_custom_all_reduce = True

    @classmethod
    def check_and_update_config(cls, vllm_config):
        if vllm_config.parallel_config.worker_cls == "auto":
            vllm_config.parallel_config.worker_cls = "vllm.v1.worker.gpu_worker.Worker"

    @classmethod
    def get_attn_backend_cls(cls, *args, **kwargs):
        return "tests.support.cuda_stand_in.attention.Backend"

    @classmethod
    def get_device_communicator_cls(cls):
        return "vllm_ascend_spec.ascend.communicator.Communicator"

    @classmethod
    def support_hybrid_kv_cache(cls):
        return True

    @classmethod
    def support_static_graph_mode(cls):
        return True

    @classmethod
    def is_pin_memory_available(cls):
        return False

    @classmethod
    def import_kernels(cls):
        """vLLM's compiled kernels need a GPU."""

    @classmethod
    def check_if_supports_dtype(cls, dtype):
        """The CPU has them all."""

    @classmethod
    def get_device_name(cls, device_id=0):
        return "a stand-in for CUDA"

    @classmethod
    def num_compute_units(cls, device_id=0):
        return 1

    @classmethod
    def get_current_memory_usage(cls, device=None):
        return 0

    @classmethod
    def set_device(cls, device):
        """Every rank has the same CPU."""

    @classmethod
    def manual_seed_all(cls, seed):
        torch.manual_seed(seed)

    def current_stream(self):
        return torch.cuda.current_stream()

    def graph_pool_handle(self):
        return torch.cuda.graph_pool_handle()
