"""The sizes of the state that a gated delta net layer keeps for one request, on one rank."""

from dataclasses import dataclass
from math import prod
from typing import TYPE_CHECKING

from vllm_ascend_spec.ascend.families import is_recurrent

if TYPE_CHECKING:
    from transformers import PretrainedConfig
    from vllm.config import VllmConfig

_MIN_KEPT_STATES = 4  # even a single user has a system prompt and a few chats


def num_cached_states(vllm_config: "VllmConfig") -> int:
    """Returns how many prefixes can have their recurrent state cached, on our own device."""
    if vllm_config.cache_config.enable_prefix_caching and is_recurrent(vllm_config.model_config):
        return max(vllm_config.scheduler_config.max_num_seqs, _MIN_KEPT_STATES)
    return 0


@dataclass(frozen=True)
class StateSizes:
    """The dimensions of one layer on one tensor-parallel rank."""

    key_heads: int
    heads: int  # value heads
    key_size: int
    value_size: int
    taps: int  # the kernel size of the convolution
    max_k: int  # the largest number of draft tokens that a request can have in a step

    @classmethod
    def of(cls, config: "PretrainedConfig", ranks: int, max_k: int) -> "StateSizes":
        """Reads the sizes from a model's text config, for a tensor-parallel size of `ranks`."""
        return cls(
            key_heads=config.linear_num_key_heads // ranks,
            heads=config.linear_num_value_heads // ranks,
            key_size=config.linear_key_head_dim,
            value_size=config.linear_value_head_dim,
            taps=config.linear_conv_kernel_dim,
            max_k=max_k,
        )

    @property
    def channels(self) -> int:
        """The width of a token's queries, keys and values together, which the convolution takes."""
        return 2 * self.key_heads * self.key_size + self.heads * self.value_size

    @property
    def ring(self) -> int:
        """The length of the ring buffers that hold a request's latest rows.

        It is enough for the convolution even after every draft token is rejected.
        """
        return self.max_k + self.taps - 1

    @property
    def shapes(self) -> tuple[tuple[int, ...], ...]:
        """The shapes of the state, of the delta rule's ring, and of the convolution's ring."""
        state = (self.heads, self.key_size, self.value_size)
        width = self.channels + 2 * self.heads  # each head adds a decay and a strength
        return state, (self.ring, width), (self.ring, self.channels)

    def bytes(self, an_input: int) -> int:
        """Returns the bytes of one request's slot.

        The convolution's ring has `an_input` bytes an element, and the rest is float32.
        """
        state, rows, inputs = map(prod, self.shapes)
        return 4 * (state + rows) + an_input * inputs
