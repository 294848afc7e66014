"""Learns on the device how often a draft token is accepted, by how sure the drafter was of it.

A drafter's probability is not that rate. A greedy target accepts more often than a sampled one, and
each drafter errs in its own way. vLLM's `OnlineAcceptanceEstimator` has the same purpose, but it
needs Triton, ignores the temperature, and learns only from the tokens that were verified.
"""

import torch
from torch import Tensor

from vllm_ascend_spec.speculation.tensors import add_where

_BUCKETS = 16  # of equal width, in the probability of the drafter's likeliest token
_TEMPERATURES_PER_KIND = 1 / 3
# A request's *kind* is its temperature, rounded to those steps, and whether its draft tokens are
# drawn at random. At first a kind's rate rises in a line, from this one at probability 0 to 1.
_LOWEST_RATES = (0.2, 0.18, 0.12, 0.05, 0.02)
_LOWEST_RATES_IF_DRAWN = (0.2, 0.35, 0.45, 0.5, 0.5)
_PRIOR_TOKENS = 12  # A bucket's first rate weighs as much as so many graded tokens.
_MEMORY_TOKENS = 4096  # A kind's older tokens fade once it has so many.


class Calibration:
    """A table of acceptance rates. A *cell* is a flat index into its [kinds, buckets].

    It counts in integers before it averages, so all tensor-parallel ranks hold the same table.
    """

    def __init__(self, device: torch.device) -> None:
        lowest = torch.tensor([*_LOWEST_RATES, *_LOWEST_RATES_IF_DRAWN], device=device)[:, None]
        middles = (torch.arange(_BUCKETS, device=device) + 0.5) / _BUCKETS
        rates = (lowest + (1 - lowest) * middles).float()
        # Each is [kinds, buckets, 2]: the numbers of rejected and of accepted tokens.
        self._prior = _PRIOR_TOKENS * torch.stack([1 - rates, rates], dim=2)
        self._graded = torch.zeros_like(self._prior)
        self.rates = torch.empty_like(rates).flatten()  # [cells]
        # [kinds]: the rate of a token that has not been drafted yet.
        self.mean_rates = torch.empty_like(rates[:, 0])
        self.reset()

    def reset(self) -> None:
        self._graded.zero_()
        self._update_rates()

    @staticmethod
    def kinds(temperature: Tensor, is_drawn: Tensor | None) -> Tensor:
        """Takes and returns one value for each request."""
        count = len(_LOWEST_RATES)
        kinds = (temperature / _TEMPERATURES_PER_KIND + 0.5).clamp_(max=count - 1).long()
        return kinds if is_drawn is None else kinds + count * is_drawn

    @staticmethod
    def cells(kinds: Tensor, probabilities: Tensor) -> Tensor:
        """Takes [requests] and [requests, n], and returns [requests, n]."""
        buckets = (probabilities * _BUCKETS).nan_to_num_().clamp_(0, _BUCKETS - 1).long()
        return buckets + _BUCKETS * kinds[:, None]

    def learn(self, cells: Tensor, is_accepted: Tensor, is_graded: Tensor) -> None:
        """Counts the tokens that `is_graded` selects. All three have the same shape."""
        counts = torch.zeros_like(self._graded, dtype=torch.int32)
        add_where(counts, 2 * cells + is_accepted, 1, is_graded)
        totals = self._graded.add_(counts).sum(dim=(1, 2), keepdim=True)
        self._graded.div_(totals.div_(_MEMORY_TOKENS).clamp_(min=1))
        self._update_rates()

    def _update_rates(self) -> None:
        counts = self._graded + self._prior
        torch.div(counts[..., 1], counts.sum(dim=2), out=self.rates.view(-1, _BUCKETS))
        # The prior knows nothing of how often each bucket occurs, so here it counts only once.
        counts = self._graded.sum(dim=1) + self._prior[:, _BUCKETS // 2]
        torch.div(counts[:, 1], counts.sum(dim=1), out=self.mean_rates)
