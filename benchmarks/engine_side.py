"""What the benchmarks add to `Bench`. It runs in the engine's process."""

import ctypes
import mmap
from copy import copy
from functools import partial
from typing import TYPE_CHECKING, Any

from vllm import SamplingParams
from vllm.lora.request import LoRARequest
from vllm.outputs import CompletionOutput

from vllm_ascend_spec.tools.bench.load import Bench

if TYPE_CHECKING:
    from vllm.v1.worker.gpu_worker import Worker


def _release_kv_cache(worker: "Worker") -> None:
    storages = [cache.untyped_storage() for cache in worker.model_runner.kv_caches]
    for address, size in {(each.data_ptr(), each.nbytes()) for each in storages}:
        first = -(-address // mmap.PAGESIZE) * mmap.PAGESIZE
        length = (address + size - first) // mmap.PAGESIZE * mmap.PAGESIZE
        ctypes.CDLL(None).madvise(
            ctypes.c_void_p(first), ctypes.c_size_t(length), mmap.MADV_DONTNEED
        )


class TableBench(Bench):
    def release_kv_cache(self) -> None:
        """Gives an idle engine's KV cache back to the system. It then reads as zeros, as at
        start-up, and only the blocks that requests use take memory again."""
        self._llm.collective_rpc(_release_kv_cache)

    def use_adapter(self, folder: str) -> None:
        """Loads a LoRA adapter, and gives it to every timed request."""
        request = LoRARequest("adapter", 1, folder)
        self._engine.add_lora(request)
        self._engine = copy(self._engine)  # `LLM` passes an adapter of its own, or None.
        self._engine.add_request = partial(self._engine.add_request, lora_request=request)

    def replies(self, prompts: list[list[int]], params: list[dict[str, Any]]) -> list[list[int]]:
        """Returns the greedy replies to the prompts, decoded in one batch and untimed."""
        return [list(reply.token_ids) for reply in self._generate(prompts, params)]

    def predicted(
        self, prompts: list[list[int]], params: list[dict[str, Any]]
    ) -> tuple[list[int], int]:
        """Returns the first prompt's reply, and how many of its tokens its prediction gave."""
        reply = self._generate(prompts, params)[0]
        return list(reply.token_ids), reply.spec_decode_metrics.accepted_prediction_tokens

    def _generate(
        self, prompts: list[list[int]], params: list[dict[str, Any]]
    ) -> list[CompletionOutput]:
        outputs = self._llm.generate(
            [{"prompt_token_ids": prompt} for prompt in prompts],
            [SamplingParams(**{"temperature": 0} | own) for own in params],
            use_tqdm=False,
        )
        return [output.outputs[0] for output in outputs]
