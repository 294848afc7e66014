"""The sizes of what a gated delta net layer remembers of one request, on one rank."""

from dataclasses import dataclass
from math import prod
from typing import Any

from vllm_ascend_spec.ascend.families import is_recurrent

_FEWEST_KEPT = 4  # a lone user still has a system prompt and a few chats


def kept_states(vllm_config: Any) -> int:
    """How many prefixes can have their state kept, on our own device."""
    if vllm_config.cache_config.enable_prefix_caching and is_recurrent(vllm_config.model_config):
        return max(vllm_config.scheduler_config.max_num_seqs, _FEWEST_KEPT)
    return 0


@dataclass(frozen=True)
class StateSizes:
    key_heads: int
    heads: int  # of values
    key_size: int
    value_size: int
    taps: int  # of the convolution
    most_drafts: int

    @classmethod
    def of(cls, config: Any, ranks: int, most_drafts: int) -> "StateSizes":
        heads = config.linear_num_key_heads // ranks, config.linear_num_value_heads // ranks
        sizes = config.linear_key_head_dim, config.linear_value_head_dim
        return cls(*heads, *sizes, config.linear_conv_kernel_dim, most_drafts)

    @property
    def channels(self) -> int:
        """The queries, keys and values."""
        return 2 * self.key_heads * self.key_size + self.heads * self.value_size

    @property
    def ring(self) -> int:
        """The rows that are kept: enough for the convolution after every draft is rejected."""
        return self.most_drafts + self.taps - 1

    @property
    def shapes(self) -> tuple[tuple[int, ...], ...]:
        """The state and the delta rule's last rows, in float32, and the convolution's."""
        state, width = (self.heads, self.key_size, self.value_size), self.channels + 2 * self.heads
        return state, (self.ring, width), (self.ring, self.channels)

    def bytes(self, an_input: int) -> int:
        state, rows, inputs = map(prod, self.shapes)
        return 4 * (state + rows) + an_input * inputs
