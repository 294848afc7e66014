"""EAGLE and EAGLE-3: a one-layer head that continues the target's hidden states."""

from types import SimpleNamespace

from torch import nn
from vllm.v1.worker.gpu.spec_decode.eagle.speculator import EagleSpeculator

from vllm_ascend_spec.catalog.methods import Method
from vllm_ascend_spec.proposers.drafter import Drafter


class EagleProposer(Drafter, EagleSpeculator):
    name = Method.EAGLE

    def load_draft_model(
        self, target_model: nn.Module, target_attn_layer_names: set[str]
    ) -> nn.Module:
        lender: object = target_model
        if self.parallelism.unsplit:
            # The head borrows the target's embedding and output layers, and needs them whole.
            embedding = self.parallelism.whole(target_model.model.embed_tokens)  # type: ignore[union-attr, arg-type]
            lender = SimpleNamespace(
                model=SimpleNamespace(embed_tokens=embedding),
                lm_head=self.parallelism.whole(target_model.get_submodule("lm_head")),
            )
        return super().load_draft_model(lender, target_attn_layer_names)


class Eagle3Proposer(EagleProposer):
    name = Method.EAGLE3
