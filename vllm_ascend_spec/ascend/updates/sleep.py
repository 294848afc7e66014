"""Gives the memory of the weights and of the KV cache back, so that a trainer can use the device.

Both return at their old addresses, so the graphs need no new capture.
"""

from collections.abc import Callable, Collection
from contextlib import AbstractContextManager, nullcontext

from vllm.device_allocator.sleep_mode_backend import SleepModeBackend

from vllm_ascend_spec.ascend import runtime
from vllm_ascend_spec.ascend.runtime.releasable import ReleasablePool

WEIGHTS, KV_CACHE = "weights", "kv_cache"  # vLLM's tags
NEEDS_SLEEP_MODE = (
    "vllm-ascend-spec cannot release the device's memory without --enable-sleep-mode. Start with "
    "that flag, or sleep at level 0, which only pauses the engine."
)


class Sleep(SleepModeBackend):
    def __init__(self) -> None:
        self._pools: dict[str, ReleasablePool] = {}
        # The tag of each released pool -> the function that restores what was kept of it.
        self.asleep: dict[str, Callable[[], None]] = {}

    def collecting(self, tag: str) -> AbstractContextManager[None]:
        """Encloses the allocations of a tag. Those of vLLM's other tags are small, and stay."""
        if tag not in (WEIGHTS, KV_CACHE):
            return nullcontext()
        self._pools[tag] = runtime.current().releasable_pool()
        return self._pools[tag].collecting()

    def check_awake(self, *tags: str) -> None:
        if asleep := [tag for tag in tags if tag in self.asleep]:
            raise RuntimeError(f"The engine is asleep. Call wake_up with the tags {asleep} first.")

    def suspend(self, discardable: Collection[int] = ()) -> None:
        if WEIGHTS not in self.asleep:
            weights = self._pools[WEIGHTS]
            kept = [span for span in weights.allocations() if span.address not in discardable]
            self.asleep[WEIGHTS] = weights.back_up(kept)
            weights.release()
        self.discard((KV_CACHE,))

    def discard(self, tags: tuple[str, ...]) -> None:
        if set(tags) - {KV_CACHE}:
            raise ValueError(f"Only {KV_CACHE} can be discarded, not {tags}. Sleep at level 2.")
        if tags and KV_CACHE not in self.asleep:
            self.asleep[KV_CACHE] = lambda: None  # Each block is written before it is read.
            self._pools[KV_CACHE].release()

    def resume(self, tags: list[str] | None = None) -> None:
        for tag in [tag for tag in self.asleep if tags is None or tag in tags]:
            self._pools[tag].take_again()
            self.asleep.pop(tag)()
