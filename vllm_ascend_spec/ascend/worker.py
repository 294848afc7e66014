"""The vLLM worker of our own device: an NPU, or the CPU back end."""

import gc
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache
from typing import Any

import psutil
import torch
from vllm import envs
from vllm.distributed.parallel_state import GraphCaptureContext, get_world_group
from vllm.platforms import current_platform
from vllm.platforms.interface import set_assigned_physical_gpu_ids
from vllm.utils.gc_utils import freeze_gc_heap
from vllm.utils.mem_utils import MemorySnapshot
from vllm.utils.torch_utils import set_random_seed
from vllm.v1.worker.gpu_worker import Worker, init_worker_distributed_environment
from vllm.v1.worker.utils import request_memory
from vllm.v1.worker.worker_base import CompilationTimes

from vllm_ascend_spec import upstream
from vllm_ascend_spec.ascend import runtime, warm_up
from vllm_ascend_spec.ascend.checkpoint import loading
from vllm_ascend_spec.ascend.layers.custom_ops import register_custom_ops
from vllm_ascend_spec.ascend.lockstep import LockstepRunner
from vllm_ascend_spec.ascend.ops import choice
from vllm_ascend_spec.ascend.ops.fallbacks import table
from vllm_ascend_spec.ascend.runner import AscendRunner
from vllm_ascend_spec.ascend.trials.forms import choose_forms
from vllm_ascend_spec.ascend.trials.kernels import choose_kernels
from vllm_ascend_spec.ascend.updates.sleep import NEEDS_SLEEP_MODE, WEIGHTS, Sleep
from vllm_ascend_spec.logs import logger
from vllm_ascend_spec.speculation.config import drafter_context_limit, spec_config
from vllm_ascend_spec.upstream import releases


@cache
def _capture_stream(device: torch.device) -> Any:
    """Returns the one stream on which all graphs are captured.

    The graphs' memory pool reuses a freed block only within the stream that allocated it.
    """
    return torch.cuda.Stream(device)


@contextmanager
def _on_capture_stream(device: torch.device, stream: Any = None) -> Iterator[GraphCaptureContext]:
    """Replaces vLLM's `graph_capture`, which requires a CUDA or XPU communicator."""
    stream = stream or _capture_stream(device)
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream), upstream.as_current_stream(stream):
        yield GraphCaptureContext(stream)
    torch.cuda.current_stream().wait_stream(stream)


class AscendWorker(Worker):
    """vLLM's GPU worker, with `torch.cuda` redirected to our device and with our runner."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        # Start-up collects garbage a dozen times, and need not walk every module each time.
        gc.freeze()
        upstream.redirect_torch(runtime.current().torch_names())
        upstream.copy_instead_of_mapping_host_memory()
        upstream.replace_graph_capture(_on_capture_stream)
        upstream.uncompile_embedding_mask()
        releases.keep_prompt_ranks_in_int32()
        register_custom_ops()
        super().__init__(*args, **kwargs)
        self._sleep = Sleep()
        if runtime.is_active():
            loading.install(self.vllm_config)

    def _validate_triton(self) -> None:
        """Accepts a missing Triton, because the torch fallbacks do not need it."""

    def _maybe_get_memory_pool_context(self, tag: str) -> AbstractContextManager[None]:
        return self._sleep.collecting(tag) if self.model_config.enable_sleep_mode else nullcontext()

    @property
    def sleep_mode_backend(self) -> Sleep:
        if not self.model_config.enable_sleep_mode:
            raise ValueError(NEEDS_SLEEP_MODE)
        return self._sleep

    def sleep(self, level: int = 1) -> None:
        if WEIGHTS not in self.sleep_mode_backend.asleep:
            self.model_runner.reloader.finish_update()
            super().sleep(level)

    def _discardable_parameters(self, model: torch.nn.Module) -> set[int]:
        """Keeps the drafter's own weights, which no trainer sends, and any that cannot return."""
        reloader = self.model_runner.reloader
        kept_names = self.model_config.sleep_preserve_parameter_names
        return reloader.discard(kept_names) if reloader.can_reload else set()

    def _make_model_runner(self) -> AscendRunner:
        # vLLM reports a data-parallel size of 1 to the workers of a dense model.
        shares_experts = self.parallel_config.data_parallel_size > 1
        runner_class = LockstepRunner if shares_experts else AscendRunner
        return runner_class(self.vllm_config, self.device, self._sleep)

    def init_device(self) -> None:
        parallel = self.parallel_config
        self.local_rank: int = parallel.get_local_gpu_index(self.local_rank)
        if (assigned := parallel.assigned_physical_gpu_ids) is not None:
            set_assigned_physical_gpu_ids(assigned)
            self.local_rank %= len(assigned)  # A data-parallel rank gets only its own devices.
        index = current_platform.logical_device_id_to_visible_device_id(self.local_rank)
        self.device = runtime.current().claim(index)
        init_worker_distributed_environment(
            self.vllm_config,
            self.rank,
            self.distributed_init_method,
            index,  # Out of tree, vLLM takes the local rank for the index of a group's device.
            runtime.current().dist_backend,
        )
        self._run_trials()
        set_random_seed(self.model_config.seed)
        self.init_snapshot = MemorySnapshot(device=self.device)
        if self._profiles_memory():
            self.requested_memory = request_memory(self.init_snapshot, self.cache_config)
        self._init_workspace_and_model_runner()

    def _run_trials(self) -> None:
        """Chooses the kernels and the forms, and registers the torch fallbacks that are needed."""
        if choice.wants_triton():
            choose_kernels(self.vllm_config, self.device)
        table.register(choice.current())
        choose_forms(self.vllm_config, self.device)
        torch.accelerator.empty_cache()

    def load_model(self, *, load_dummy_weights: bool = False) -> None:
        super().load_model(load_dummy_weights=load_dummy_weights)
        runtime.current().start_serving(self.parallel_config.local_world_size)
        # HCCL connects at its first collective, and waits only two minutes for a rank that is
        # still loading. This barrier is gloo's, which waits far longer.
        get_world_group().barrier()

    def _profiles_memory(self) -> bool:
        """Tells whether to profile memory. The CPU back end skips it unless it is asked to."""
        asked = self.cache_config.gpu_memory_utilization is not None
        return asked or not runtime.current().optimizes_for_cpu

    def _memory_for_graphs(self) -> int:
        """Returns the bytes to reserve for graphs, which vLLM measures only on CUDA and XPU."""
        sized_by_user = self.cache_config.kv_cache_memory_bytes
        if sized_by_user or not envs.VLLM_MEMORY_PROFILER_ESTIMATE_CUDAGRAPHS:
            return 0
        with warm_up.explaining_shortages():
            needed = self.model_runner.profile_cudagraph_memory()
        logger.info("Of that memory, %d MiB is kept for graphs.", needed >> 20)
        return needed

    def determine_available_memory(self) -> int:
        cache = self.cache_config
        default = runtime.current().default_kv_cache_bytes
        if self._profiles_memory():
            available = super().determine_available_memory() - self._memory_for_graphs()
        else:
            available = cache.kv_cache_memory_bytes or sys.maxsize
        if default is None or cache.kv_cache_memory_bytes or cache.gpu_memory_utilization:
            return available
        # The KV cache takes the device's default size, or more if one request of full length needs
        # it, as far as the machine can spare the memory.
        specs = [layer.spec for layer in self.model_runner.get_kv_cache_layer_configs().values()]
        blocks = self.model_config.max_model_len // cache.block_size + 3
        one_request = blocks * sum(spec.page_size_bytes for spec in specs)
        return min(max(default, one_request), psutil.virtual_memory().available // 2, available)

    def compile_or_warm_up_model(self) -> CompilationTimes:
        runner = self.model_runner
        if self._profiles_memory() and self.vllm_config.kernel_config.enable_jit_warmup:
            warm_up.run_requests(self)
        if runner.needs_cudagraph_capture():
            warm_up.capture_graphs(self)
        # The ranks of one replica must go on drawing the same seeds.
        set_random_seed(self.model_config.seed, self.parallel_config.data_parallel_index)
        freeze_gc_heap()
        if self.rank == 0:
            logger.info("vllm-ascend-spec: %s", self._summary())
        return CompilationTimes(0.0, 0.0)

    def _summary(self) -> str:
        spec = self.speculative_config
        speculation = "speculation off"
        if spec is not None:
            ours = spec_config(self.vllm_config)
            speculation = f"method {ours.method}; {ours.describe_length()}"
            if limit := drafter_context_limit(self.vllm_config):
                speculation += f", and none past the drafter's context of {limit:,} tokens"
        return f"{runtime.current().description()}; {speculation}; {choice.summary()}"
