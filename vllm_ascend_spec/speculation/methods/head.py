"""A drafter that continues the target's hidden states, and borrows its embedding and LM head."""

from types import SimpleNamespace

from torch import nn

from vllm_ascend_spec.speculation.methods.drafter import Drafter


class Head(Drafter):
    def load_draft_model(
        self, target_model: nn.Module, target_attn_layer_names: set[str]
    ) -> nn.Module:
        lender: object = target_model
        if self.parallelism.unsplit:  # The target's layers are sharded, so it borrows whole copies.
            embedding = self.parallelism.whole(target_model.model.embed_tokens)  # type: ignore[union-attr, arg-type]
            lender = SimpleNamespace(
                model=SimpleNamespace(embed_tokens=embedding),
                lm_head=self.parallelism.whole(target_model.get_submodule("lm_head")),
            )
        return super().load_draft_model(lender, target_attn_layer_names)
