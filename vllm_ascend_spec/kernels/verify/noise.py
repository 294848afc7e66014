"""vLLM's two random streams in plain operators. Ascend has no unsigned integers."""

import torch
from torch import Tensor

_LOW_WORD = 0xFFFFFFFF


def _signed(word: int) -> int:
    return word - (word >> 31 << 32)


def _shift_right(words: Tensor, bits: int) -> Tensor:
    return (words >> bits) & ((1 << 32 - bits) - 1)


def _rotate_left(words: Tensor, bits: int) -> Tensor:
    return (words << bits) | _shift_right(words, 32 - bits)


def _absorb(state: Tensor | int, word: Tensor) -> Tensor:
    scrambled = _rotate_left(word.int() * _signed(0xCC9E2D51), 15) * 0x1B873593
    return _rotate_left(scrambled ^ state, 13) * 5 + _signed(0xE6546B64)


def gumbel_noise(seeds: Tensor, positions: Tensor, vocab: int) -> Tensor:
    """[..., vocab], from MurmurHash3 of the seed, the position and the token."""
    state = _absorb(_absorb(_absorb(0, seeds), seeds >> 32), positions)
    bits = _absorb(state[..., None], torch.arange(vocab, device=seeds.device)) ^ 16
    bits = (bits ^ _shift_right(bits, 16)) * _signed(0x85EBCA6B)
    bits = (bits ^ _shift_right(bits, 13)) * _signed(0xC2B2AE35)
    bits = bits ^ _shift_right(bits, 16)
    uniform = _shift_right(bits, 16) * 2.0**-16 + ((bits & 0xFFFF) + 0.5) * 2.0**-32
    return -(-(-uniform.clamp(max=1 - 2.0**-24)).log1p()).log()


def acceptance_uniform(seeds: Tensor, positions: Tensor) -> Tensor:
    """Philox 4x32-10, scaled into (0, 1) as Triton's `rand` scales it."""
    a = positions & _LOW_WORD
    b = c = d = torch.zeros_like(a)
    low_key, high_key = seeds, seeds >> 32
    for _ in range(10):
        from_a, from_c = a * 0xD2511F53, c * 0xCD9E8D57
        a = ((from_c >> 32) ^ b ^ low_key) & _LOW_WORD
        c = ((from_a >> 32) ^ d ^ high_key) & _LOW_WORD
        b, d = from_c, from_a
        low_key, high_key = low_key + 0x9E3779B9, high_key + 0xBB67AE85
    return torch.where(a >> 31 != 0, _LOW_WORD - a, a).clamp(min=1) * 4.6566127342e-10
