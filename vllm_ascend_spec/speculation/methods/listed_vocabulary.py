"""Restricts a drafter's LM heads to the tokens that `draft_vocabulary` lists."""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from vllm.model_executor.layers.logits_processor import LogitsProcessor
from vllm.model_executor.layers.vocab_parallel_embedding import (
    ParallelLMHead,
    VocabParallelEmbedding,
)
from vllm.model_executor.model_loader.reload import record_metadata_for_reloading

from vllm_ascend_spec.speculation.methods.borrowed import Source, source_of


def cut_head(target: nn.Module, head: ParallelLMHead, rows: Tensor) -> nn.Module:
    """Returns a new LM head that has only these rows of `head`.

    The old head stays intact, since it may be the target's or be tied to an embedding. If it is
    sharded, the new one is sharded evenly too, and every rank must make this call.
    """
    weight = VocabParallelEmbedding.forward(head, rows.to(head.weight.device))
    with torch.device(weight.device):
        cut = ParallelLMHead(*weight.shape, params_dtype=weight.dtype, disable_tp=head.tp_size == 1)
        cut.weight_loader(cut.weight, weight)
        if source := source_of(head, target):
            Source(source.layer, rows).note_in(cut)
        else:  # A reload brings the whole of the drafter's own head.
            cut.weight.weight_loader = lambda param, whole: cut.weight_loader(param, whole[rows])
            record_metadata_for_reloading(cut)
    return cut


class ListedVocabulary:
    """Replaces a drafter's LM heads in place, and maps their columns back to token ids.

    The model's logits then have one column for each listed token that it can draft. `with_rows`
    returns a new head that has only the given rows of an old one.
    """

    def __init__(
        self,
        model: Any,
        listed: Sequence[int],
        vocab_size: int,
        with_rows: Callable[[ParallelLMHead, Tensor], nn.Module],
    ) -> None:
        # DFlash2 has a second one for its candidates, which follows the size of the head.
        processor = next(each for each in model.modules() if isinstance(each, LogitsProcessor))
        device = next(model.parameters()).device
        known = torch.arange(processor.org_vocab_size, device="cpu")  # the token of each row
        if (offsets := getattr(model, "draft_id_to_target_id", None)) is not None:
            known = known + offsets.cpu()
        rows = torch.isin(known, known.new_tensor(listed)).nonzero()[:, 0]
        if not len(rows):
            raise ValueError(
                f"The drafter can draft {len(known):,} tokens, and draft_vocabulary lists none "
                "of them. List more, or remove the setting."
            )
        cut = cache(lambda head: with_rows(head, rows))  # Stages may share one head.
        for name, layer in list(model.named_modules(remove_duplicate=False)):
            if isinstance(layer, ParallelLMHead):
                model.set_submodule(name, cut(layer))
        processor.org_vocab_size = len(rows)

        columns = known.new_full((vocab_size,), len(rows))
        columns[known[rows]] = torch.arange(len(rows), device="cpu")
        self.tokens = known[rows].to(device)  # [listed]: each column's token
        # [vocab]: each token's column. An unlisted token has the one past the last.
        self._columns = columns.to(device)

    def spread(self, logits: Tensor) -> Tensor:
        """Expands logits from [rows, listed] to [rows, vocab], with -inf for unlisted tokens."""
        return nn.functional.pad(logits, (0, 1), value=-torch.inf).index_select(1, self._columns)
