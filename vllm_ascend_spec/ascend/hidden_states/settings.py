"""Resolves the settings of `extract_hidden_states`, and refuses what would save wrong states."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from vllm.config import ModelConfig, ParallelConfig, SpeculativeConfig, VllmConfig
from vllm.v1.worker.gpu.spec_decode.extract_hidden_states_config import (
    ExtractHiddenStatesSpeculatorConfig,
)

from vllm_ascend_spec import upstream
from vllm_ascend_spec.ascend.families import is_recurrent
from vllm_ascend_spec.ascend.quantization import rotation
from vllm_ascend_spec.ascend.quantization.formats.base import QuantFormat
from vllm_ascend_spec.speculation.backend import CreateSpeculativeConfig, Settings
from vllm_ascend_spec.speculation.catalog import EXTRACT_HIDDEN_STATES
from vllm_ascend_spec.speculation.methods.eagle.config import LAYERS
from vllm_ascend_spec.speculation.settings.refusal import Refusal, problems_in, raise_first

if TYPE_CHECKING:
    from vllm.engine.arg_utils import EngineArgs

METHOD = EXTRACT_HIDDEN_STATES
CONNECTOR = "ExampleHiddenStatesConnector"
_KEYS = {"method", "num_speculative_tokens", "draft_model_config"}


class ExtractorConfig(ExtractHiddenStatesSpeculatorConfig):
    speculator_class = "vllm_ascend_spec.ascend.hidden_states.proposer.Extractor"


def register() -> None:
    upstream.replace_builtin_method(METHOD, f"{__name__}.{ExtractorConfig.__name__}")


def is_on(config: VllmConfig) -> bool:
    return config.speculative_config is not None and config.speculative_config.method == METHOD


@dataclass(frozen=True)
class _Asked:
    """What the user has asked for, before vLLM has resolved it."""

    settings: Settings
    connector: str | None
    target: ModelConfig
    target_format: QuantFormat | None
    parallel: ParallelConfig

    @property
    def layers(self) -> Any:
        hf_config = self.settings.get("draft_model_config", {}).get("hf_config")
        return hf_config.get(LAYERS) if isinstance(hf_config, dict) else None

    @property
    def depth(self) -> int:
        return self.target.get_total_num_hidden_layers()

    @property
    def has_sound_layers(self) -> bool:
        """vLLM saves the states in the model's order, whatever the list's is."""
        layers = self.layers
        is_list = isinstance(layers, list | tuple) and len(layers) > 0
        return is_list and list(layers) == [n for n in range(self.depth + 1) if n in layers]


_REFUSALS: list[Refusal[_Asked]] = [
    Refusal(
        when=lambda a: a.connector != CONNECTOR,
        cause=f"{METHOD} saves nothing without its KV connector.",
        remedy=f"Name {CONNECTOR} in --kv-transfer-config, as in docs/own-head.md.",
    ),
    Refusal(
        when=lambda a: not a.has_sound_layers,
        cause=lambda a: (
            f"{METHOD} needs a rising list of layers from 0 to {a.depth}, but has {a.layers!r}."
        ),
        remedy=f'Give it as "draft_model_config": {{"hf_config": {{"{LAYERS}": [...]}}}}.',
    ),
    Refusal(
        when=lambda a: a.settings.keys() - _KEYS,
        cause=lambda a: f"{min(a.settings.keys() - _KEYS)} would have no effect with {METHOD}.",
        remedy="Remove it.",
    ),
    Refusal(
        when=lambda a: a.settings.get("num_speculative_tokens", 1) != 1,
        cause=f"{METHOD} drafts nothing, and vLLM takes only a num_speculative_tokens of 1 for it.",
        remedy="Give 1.",
    ),
    Refusal(
        when=lambda a: rotation.is_rotated(a.target_format),
        cause=lambda a: (
            f"{a.target.model} is rotated (QuaRot), so {METHOD} would save rotated states, whereas "
            "a head is served with unrotated ones."
        ),
        remedy="Take the states from the checkpoint that it was quantized from.",
    ),
    Refusal(
        when=lambda a: is_recurrent(a.target),
        cause=lambda a: (
            f"{a.target.model} has recurrent layers, beside whose state and prefix cache {METHOD} "
            "is untried."
        ),
        remedy="Draft with the model's MTP layer, or take its states on another platform.",
    ),
    Refusal(
        when=lambda a: a.parallel.pipeline_parallel_size > 1,
        cause=f"{METHOD} cannot run in a pipeline, where only the last stage has the states.",
        remedy="Use --tensor-parallel-size instead.",
    ),
    Refusal(
        when=lambda a: a.parallel.data_parallel_size > 1 and a.target.is_moe,
        cause=f"{METHOD} is untried on data-parallel ranks that share experts.",
        remedy="Use --tensor-parallel-size instead.",
    ),
]


def _connector(args: "EngineArgs") -> str | None:
    return args.kv_transfer_config.kv_connector if args.kv_transfer_config else None


def check_connector(args: "EngineArgs", settings: Settings | None) -> None:
    """Refuses the connector under any other method, or none."""
    if _connector(args) == CONNECTOR and (settings or {}).get("method") != METHOD:
        cause = f"{CONNECTOR} has nothing to save without the speculative method {METHOD}."
        raise_first([f"{cause} Set that, as in docs/own-head.md."])


def resolve(
    args: "EngineArgs",
    create: CreateSpeculativeConfig,
    settings: Settings,
    target: ModelConfig,
    target_format: QuantFormat | None,
    parallel: ParallelConfig,
) -> SpeculativeConfig | None:
    asked = _Asked(settings, _connector(args), target, target_format, parallel)
    raise_first(problems_in(asked, _REFUSALS))
    # Only decode steps have graphs, and a trainer's requests end with their prefill.
    target.enforce_eager = True
    return create({"num_speculative_tokens": 1} | settings)
