"""Patches vLLM's Mooncake connector, and the end of a step whose KV cache is transferred."""

from collections.abc import Awaitable, Callable, Mapping
from typing import TYPE_CHECKING, Any

from vllm_ascend_spec.upstream.worker import decorate

if TYPE_CHECKING:
    from vllm.v1.worker.gpu.async_utils import AsyncOutput
    from vllm.v1.worker.gpu.model_runner import GPUModelRunner


def check_mooncake_peers(
    connector: Any, check: Callable[[Mapping[str, int], Mapping[str, int], int], None]
) -> None:
    """Has a prefill worker call `check(own, theirs, their_ranks)` before it serves a new peer.

    The first two map each layer to the bytes of one of its blocks. The connector sends the text of
    an error back to the peer. It has no hook for such a check, and assumes a layout of its own.
    """
    worker = connector.connector_worker

    async def send(
        original: Callable[..., Awaitable[None]], identity: bytes, socket: Any, pull: Any
    ) -> None:
        if pull.registered_layer_names:  # A peer lists them until it has been served once.
            own = zip(worker.registered_layer_names, worker.kv_block_len_per_layer, strict=True)
            theirs = zip(pull.registered_layer_names, pull.kv_block_lens, strict=True)
            check(dict(own), dict(theirs), pull.remote_tp_size)
        await original(identity, socket, pull)

    decorate(worker, "send_kv_to_decode", send)


def align_mooncake_regions(connector: Any, alignment: int) -> None:
    """Widens the memory that the connector registers to whole pages of so many bytes.

    It registers a cache's storage, which starts wherever torch's allocator has put it.
    """

    def regions(original: Callable[..., Any], starts: list[int], lengths: list[int]) -> Any:
        ends = [
            -(-sum(each) // alignment) * alignment for each in zip(starts, lengths, strict=True)
        ]
        starts = [start // alignment * alignment for start in starts]
        return original(starts, [end - start for start, end in zip(starts, ends, strict=True)])

    decorate(connector.connector_worker, "_memory_regions", regions)


def report_after_drafting(runner: "GPUModelRunner", output: "AsyncOutput") -> None:
    """Holds a step's output back until the device has done all of the step.

    vLLM 0.35 reports a step once its tokens are copied, which is before the drafter has written
    its KV cache. A connector could then send those blocks too early.
    """
    runner.output_copy_stream.wait_stream(runner.main_stream)
    output.copy_event.record(runner.output_copy_stream)
