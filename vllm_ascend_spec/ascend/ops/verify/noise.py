"""vLLM's two random streams, in torch.

The code uses no unsigned integer and no shift operator, so that it runs on an NPU's vector cores.
"""

import torch
from torch import Tensor

from vllm_ascend_spec.speculation.tensors import shift_right

_LOW_WORD = 0xFFFFFFFF


def _signed(word: int) -> int:
    """Returns the int32 that has the bits of this uint32."""
    return (word + 2**31) % 2**32 - 2**31


def _high_bits(words: Tensor, dropped: int) -> Tensor:
    """Shifts int32 words right by `dropped` bits, as if they were unsigned."""
    return shift_right(words, dropped).bitwise_and_(2 ** (32 - dropped) - 1)


def _rotate_left(words: Tensor, bits: int) -> Tensor:
    return (words * 2**bits) | _high_bits(words, 32 - bits)


def _absorb(state: Tensor, word: Tensor) -> Tensor:
    """Mixes one 32-bit word into a MurmurHash3 state."""
    scrambled = _rotate_left(word.int() * _signed(0xCC9E2D51), 15) * 0x1B873593
    # MurmurHash3 rotates after the XOR. Rotating first gives the same bits, and works on the
    # operands before they broadcast to the size of the logits.
    mixed = _rotate_left(scrambled, 13) ^ _rotate_left(state, 13)
    return mixed.mul_(5).add_(_signed(0xE6546B64))


def gumbel_noise(seeds: Tensor, positions: Tensor, vocab: int) -> Tensor:
    """Returns Gumbel noise, [..., vocab], from the MurmurHash3 of seed, position and token id."""
    return gumbel_noise_at(seeds, positions, torch.arange(vocab, device=seeds.device))


def gumbel_noise_at(seeds: Tensor, positions: Tensor, tokens: Tensor) -> Tensor:
    """Returns that noise for the given [..., n] token ids alone."""
    state = torch.zeros_like(seeds, dtype=torch.int32)
    for word in (seeds, shift_right(seeds, 32), positions):
        state = _absorb(state, word)
    # The rest works in place, since each new tensor would be as large as the logits.
    bits = _absorb(state[..., None], tokens).bitwise_xor_(16)
    bits.bitwise_xor_(_high_bits(bits, 16)).mul_(_signed(0x85EBCA6B))
    bits.bitwise_xor_(_high_bits(bits, 13)).mul_(_signed(0xC2B2AE35))
    high = _high_bits(bits, 16)
    low = bits.bitwise_xor_(high).bitwise_and_(0xFFFF)
    minus_uniform = (low + 0.5).mul_(2.0**-16).add_(high).mul_(-(2.0**-16))
    return minus_uniform.clamp_(min=2.0**-24 - 1).log1p_().neg_().log_().neg_()


def acceptance_uniform(seeds: Tensor, positions: Tensor) -> Tensor:
    """Returns a uniform number in (0, 1) from Philox 4x32-10, scaled as Triton's `rand` does."""
    a = positions & _LOW_WORD
    b = c = d = torch.zeros_like(a)
    low_key, high_key = seeds, shift_right(seeds, 32)
    for _ in range(10):
        from_a, from_c = a * 0xD2511F53, c * 0xCD9E8D57
        a = (shift_right(from_c, 32) ^ b ^ low_key) & _LOW_WORD
        c = (shift_right(from_a, 32) ^ d ^ high_key) & _LOW_WORD
        b, d = from_c, from_a
        low_key, high_key = low_key + 0x9E3779B9, high_key + 0xBB67AE85
    return torch.where(a < 2**31, a, _LOW_WORD - a).clamp(min=1) * 4.6566127342e-10
