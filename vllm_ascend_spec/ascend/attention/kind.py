"""What a kind of attention supplies, beside its layers. The defaults suit paged attention."""

from typing import TYPE_CHECKING

from vllm.config import ModelConfig, ParallelConfig, SpeculativeConfig, VllmConfig
from vllm.exceptions import VLLMValidationError

if TYPE_CHECKING:
    from vllm.engine.arg_utils import EngineArgs


def refuse_media() -> None:
    raise VLLMValidationError(
        "vllm-ascend-spec serves this model for text alone. Send no image, video or audio.",
        parameter="messages",
    )


class AttentionKind:
    """A family's record names its kind. A check raises an error that names cause and remedy."""

    # At start-up.

    def check_model(self, model: ModelConfig) -> None:
        """Refuses sizes that the kind's kernels cannot take."""

    def check_as_draft_model(self, name: str) -> None:
        """Refuses a whole model of this kind as the drafter, if it cannot be one."""

    def adapt_model_config(self, model: ModelConfig) -> None:
        """Edits the config of a target, an MTP layer or a draft model, before it is built."""

    def resolve_args(
        self,
        args: "EngineArgs",
        target: ModelConfig,
        parallel: ParallelConfig,
        spec: SpeculativeConfig | None,
    ) -> None:
        """Checks flags and gives them defaults, while it is still known which the user has set."""

    def apply_defaults(self, config: VllmConfig) -> None:
        """Runs with the platform's defaults, and so again in every process."""

    def speculation_scheduler(self, config: VllmConfig) -> str | None:
        """Returns the name of a subclass of `SpeculationScheduler`, if the kind needs one."""
        return None

    # For each request.

    def check_streamed_input(self) -> None:
        """Refuses a request whose input arrives as a stream, if the kind cannot serve one."""

    def check_media(self) -> None:
        """Refuses a request with an image, a video or audio, if vLLM's refusal would mislead."""
