"""Each method's vLLM `SpeculatorConfig`. Every process imports these, so they stay light."""

from typing import Any

from vllm.v1.worker.gpu.spec_decode.eagle import config as eagle
from vllm.v1.worker.gpu.spec_decode.ngram.config import NgramSpeculatorConfig
from vllm.v1.worker.gpu.spec_decode.speculator_config import DraftModelSpeculatorConfig
from vllm.v1.worker.gpu.spec_decode.standalone_ar.config import StandaloneARSpeculatorConfig
from vllm.v1.worker.gpu.spec_decode.suffix.config import SuffixSpeculatorConfig

_PROPOSERS = "vllm_ascend_spec.proposers."


class NgramConfig(NgramSpeculatorConfig):
    speculator_class = _PROPOSERS + "ngram.NgramProposer"


class SuffixConfig(SuffixSpeculatorConfig):
    speculator_class = _PROPOSERS + "suffix.SuffixProposer"


class DrafterConfig(DraftModelSpeculatorConfig):
    """A method with weights."""

    draft_has_own_vocab = False  # settings/drafters.py compares them, and allows for padding

    @property
    def max_model_len(self) -> None:
        """vLLM would cut the whole server's context to a limit given here."""

    @property
    def context_limit(self) -> int | None:
        """The longest request that gets drafts."""
        spec = self.spec_config
        limit = spec.max_model_len or super().max_model_len
        return limit if limit and limit < spec.target_model_config.max_model_len else None


class DraftModelConfig(DrafterConfig, StandaloneARSpeculatorConfig):
    speculator_class = _PROPOSERS + "draft_model.DraftModelProposer"


class EagleConfig(DrafterConfig, eagle.EagleSpeculatorConfig):
    speculator_class = _PROPOSERS + "eagle.EagleProposer"


class Eagle3Config(DrafterConfig, eagle.Eagle3SpeculatorConfig):
    speculator_class = _PROPOSERS + "eagle.Eagle3Proposer"


class MlpConfig(DrafterConfig):
    speculator_class = _PROPOSERS + "mlp.MlpProposer"

    @classmethod
    def resolve_num_speculative_tokens(cls, spec: Any) -> None:
        stages = spec.draft_model_config.hf_config.n_predict
        spec.num_speculative_tokens = spec.num_speculative_tokens or stages
        if spec.num_speculative_tokens > stages:
            raise ValueError(
                f"num_speculative_tokens is {spec.num_speculative_tokens}, but the MLP speculator "
                f"{spec.model} has {stages} stages. Ask for at most {stages}."
            )
