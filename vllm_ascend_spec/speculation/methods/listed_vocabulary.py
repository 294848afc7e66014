"""Cuts a drafter's output layers down to the tokens on a list."""

from collections.abc import Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from vllm.model_executor.layers.logits_processor import LogitsProcessor
from vllm.model_executor.layers.vocab_parallel_embedding import (
    ParallelLMHead,
    VocabParallelEmbedding,
)


def _with_rows(head: Any, rows: Tensor) -> nn.Module:
    """A new layer, since the old may be the target's, or share its weight with an embedding.
    If that is split, so is this, evenly, and every rank must call."""
    weight = VocabParallelEmbedding.forward(head, rows.to(head.weight.device))
    with torch.device(weight.device):
        cut = ParallelLMHead(*weight.shape, params_dtype=weight.dtype, disable_tp=head.tp_size == 1)
    cut.weight_loader(cut.weight, weight)
    return cut


class ListedVocabulary:
    """After this, the model's logits have one column for each listed token that it knows."""

    def __init__(self, model: Any, listed: Sequence[int], vocab_size: int) -> None:
        (processor,) = (each for each in model.modules() if isinstance(each, LogitsProcessor))
        where = next(model.parameters()).device
        known = torch.arange(processor.org_vocab_size, device="cpu")  # the token of each row
        if (offsets := getattr(model, "draft_id_to_target_id", None)) is not None:
            known = known + offsets.cpu()
        rows = torch.isin(known, known.new_tensor(listed)).nonzero()[:, 0]
        if not len(rows):
            raise ValueError(
                f"The drafter can draft {len(known):,} tokens, and draft_vocabulary lists none "
                "of them. List more, or remove the setting."
            )
        cut = cache(lambda head: _with_rows(head, rows))  # stages may share one
        for name, layer in list(model.named_modules(remove_duplicate=False)):
            if isinstance(layer, ParallelLMHead):
                model.set_submodule(name, cut(layer))
        processor.org_vocab_size = len(rows)

        columns = known.new_full((vocab_size,), len(rows))
        columns[known[rows]] = torch.arange(len(rows), device="cpu")
        self.tokens = known[rows].to(where)  # [listed]: each column's token
        self._columns = columns.to(where)  # [vocab]: each token's column, or the one past the last

    def spread(self, logits: Tensor) -> Tensor:
        """[rows, listed] as [rows, vocab], where the other tokens have no chance."""
        return nn.functional.pad(logits, (0, 1), value=-torch.inf).index_select(1, self._columns)
