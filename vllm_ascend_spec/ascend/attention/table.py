"""Every kind of attention, by the name that a family's record gives."""

from typing import TYPE_CHECKING

from vllm.config import ModelConfig

from vllm_ascend_spec.ascend.attention.kind import AttentionKind
from vllm_ascend_spec.ascend.attention.latent.kind import LatentAttention
from vllm_ascend_spec.ascend.attention.recurrent.kind import RecurrentAttention
from vllm_ascend_spec.ascend.families import family_of

if TYPE_CHECKING:
    from transformers import PretrainedConfig

PAGED = AttentionKind()
_KINDS = {"paged": PAGED, "recurrent": RecurrentAttention(), "latent": LatentAttention()}


def kind_of(model: "ModelConfig | PretrainedConfig") -> AttentionKind:
    """A head belongs to no family, and has paged attention."""
    family = family_of(model)
    return _KINDS[family.attention] if family else PAGED


def check_streamed_input(model: ModelConfig) -> None:
    kind_of(model).check_streamed_input()


def check_media(model: ModelConfig) -> None:
    kind_of(model).check_media()
