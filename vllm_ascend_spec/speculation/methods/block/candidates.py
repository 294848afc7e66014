"""Has DFlash2 take its candidates from the tokens of `draft_vocabulary`, on either back end."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from torch import Tensor, nn

from vllm_ascend_spec import upstream
from vllm_ascend_spec.speculation.catalog import DFLASH2, DRAFT_VOCABULARY
from vllm_ascend_spec.speculation.methods.block.config import setting

if TYPE_CHECKING:
    from vllm.config import SpeculativeConfig


def list_problem(spec: "SpeculativeConfig", listed: Sequence[int] | None) -> str | None:
    """Says why the list is too short for a DFlash2 head, or returns None."""
    drafter = spec.draft_model_config
    if not listed or drafter is None or drafter.architecture != DFLASH2:
        return None
    # Each rank finds a position's candidates in its own part of the LM head.
    top_k = setting(drafter.hf_config, "selector_top_k", 0)
    needed = top_k * spec.target_parallel_config.tensor_parallel_size
    if len(listed) >= needed:
        return None
    return (
        f"{DRAFT_VOCABULARY} has {len(listed)} tokens, but the DFlash2 head {drafter.model} needs "
        f"{needed}: its {top_k} candidates for each tensor-parallel rank."
    )


def map_candidates(model: nn.Module, tokens: Tensor) -> None:
    """Maps the columns of a cut LM head to `tokens`, by which the selector reads its codebooks."""

    def as_tokens(
        compute: Callable[[Tensor], tuple[Tensor, Tensor]], hidden_states: Tensor
    ) -> tuple[Tensor, Tensor]:
        columns, logits = compute(hidden_states)  # [rows, top_k]
        # A row of NaN may rank the head's padding first.
        return tokens[columns.clamp(max=len(tokens) - 1)], logits

    upstream.decorate(model, "compute_candidates", as_tokens)
