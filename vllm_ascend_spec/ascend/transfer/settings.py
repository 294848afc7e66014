"""Completes --kv-transfer-config, and refuses what a connector would silently get wrong."""

from collections.abc import Iterator
from importlib import import_module
from typing import TYPE_CHECKING

from vllm.config import KVTransferConfig, ModelConfig, VllmConfig

from vllm_ascend_spec.ascend import runtime
from vllm_ascend_spec.ascend.families import GUEST_MODE, is_recurrent
from vllm_ascend_spec.ascend.hidden_states import settings as hidden_states
from vllm_ascend_spec.logs import logger
from vllm_ascend_spec.speculation.backend import Settings
from vllm_ascend_spec.speculation.settings.refusal import Refusal, problems_in, raise_first

if TYPE_CHECKING:
    from vllm.engine.arg_utils import EngineArgs

MOONCAKE = "MooncakeConnector"
EXAMPLE = "ExampleConnector"  # It keeps each prompt's KV cache in files.
_SERVED = (MOONCAKE, EXAMPLE, hidden_states.CONNECTOR)
SAME_SIZE_REMEDY = "Give both nodes the same --tensor-parallel-size."
WHOLE_DRAFTER_REMEDY = "Set draft_tensor_parallel_size to 1 on both nodes."


def connector_of(config: VllmConfig) -> str | None:
    return config.kv_transfer_config and config.kv_transfer_config.kv_connector


def _stated_sizes(transfer: KVTransferConfig | None) -> set[int]:
    """Returns the nodes' tensor-parallel sizes, where they are stated as vllm-ascend wants them.

    vLLM's connector has no such setting. Without it, pairing.py finds a mismatch at the first
    request.
    """
    nodes = [transfer.get_from_extra_config(n, {}) for n in ("prefill", "decode") if transfer]
    sizes = (node.get("tp_size") for node in nodes if isinstance(node, dict))
    return {size for size in sizes if isinstance(size, int) and size > 0}


def _cuts_heads_unequally(model: ModelConfig, transfer: KVTransferConfig | None) -> bool:
    """Tells whether a rank holds more of the model's KV heads on one node than on the other."""
    if model.use_mla:  # Every rank holds all the latents.
        return False
    return len({min(size, model.get_total_num_kv_heads()) for size in _stated_sizes(transfer)}) > 1


def _splits_its_drafter_unequally(config: VllmConfig) -> bool:
    spec, transfer = config.speculative_config, config.kv_transfer_config
    if spec is None or spec.draft_model_config in (None, config.model_config):
        return False
    is_whole = spec.draft_tensor_parallel_size == 1
    return not is_whole and _cuts_heads_unequally(spec.draft_model_config, transfer)


def _sizes_in_words(config: VllmConfig) -> str:
    return " and ".join(map(str, sorted(_stated_sizes(config.kv_transfer_config))))


_MOONCAKE_REFUSALS: list[Refusal[VllmConfig]] = [
    Refusal(
        when=lambda c: _cuts_heads_unequally(c.model_config, c.kv_transfer_config),
        cause=lambda c: (
            f"The nodes have tensor-parallel sizes {_sizes_in_words(c)}, and vllm-ascend-spec "
            f"cannot transfer the grouped KV heads of {c.model_config.model} between unequal ones."
        ),
        remedy=f"{SAME_SIZE_REMEDY} {GUEST_MODE}",
    ),
    Refusal(
        when=_splits_its_drafter_unequally,
        cause=lambda c: (
            f"The nodes have tensor-parallel sizes {_sizes_in_words(c)}, and vllm-ascend-spec "
            "cannot transfer the grouped KV heads of a drafter that is split between unequal ones."
        ),
        remedy=WHOLE_DRAFTER_REMEDY,
    ),
]
_EXAMPLE_REFUSALS: list[Refusal[VllmConfig]] = [
    Refusal(
        when=lambda c: c.parallel_config.world_size > 1,
        cause=f"{EXAMPLE} names its files by the prompt, so several ranks would share one file.",
        remedy=f"Use {MOONCAKE}, or one rank.",
    ),
    Refusal(
        when=lambda c: c.lora_config,
        cause=f"{EXAMPLE} would give one LoRA adapter the KV cache of another.",
        remedy=f"Use {MOONCAKE}, or drop --enable-lora.",
    ),
    Refusal(
        when=lambda c: (
            c.scheduler_config.enable_chunked_prefill
            or c.scheduler_config.long_prefill_token_threshold
        ),
        cause=f"{EXAMPLE} saves a prompt after its first chunk, when the rest is not computed.",
        remedy="Pass --no-enable-chunked-prefill, and no --long-prefill-token-threshold.",
    ),
    Refusal(
        when=lambda c: not c.kv_transfer_config.get_from_extra_config("shared_storage_path", None),
        cause=f"{EXAMPLE} would load what any other model has left in the temporary folder.",
        remedy="Name a folder for this model in kv_connector_extra_config.shared_storage_path.",
    ),
]


def _mooncake_problems(config: VllmConfig) -> Iterator[str]:
    yield from problems_in(config, _MOONCAKE_REFUSALS)
    try:
        import_module("mooncake.engine")
    except ImportError as error:
        yield (
            f"{MOONCAKE} needs Mooncake's transfer engine, which does not load: {error}. "
            f"{runtime.current().mooncake_installation} Or use {EXAMPLE} (docs/prefill-decode.md)."
        )


def problems(config: VllmConfig) -> Iterator[str]:
    """Yields each reason why the configured connector cannot serve."""
    connector = connector_of(config)
    if connector in (MOONCAKE, EXAMPLE) and is_recurrent(config.model_config):
        yield (
            f"vllm-ascend-spec cannot transfer the recurrent state of {config.model_config.model}, "
            f"which is not in the KV cache. Drop --kv-transfer-config. {GUEST_MODE}"
        )
    if connector == MOONCAKE:
        yield from _mooncake_problems(config)
    elif connector == EXAMPLE:
        yield from problems_in(config, _EXAMPLE_REFUSALS)


def resolve_args(args: "EngineArgs") -> None:
    """Checks the connector's name before vLLM looks it up, and sets the defaults that it needs."""
    transfer = args.kv_transfer_config
    if transfer is None or transfer.kv_connector is None:
        return
    if transfer.kv_connector not in _SERVED or transfer.kv_connector_module_path:
        source = transfer.kv_connector_module_path
        name = f"{source}.{transfer.kv_connector}" if source else transfer.kv_connector
        remedy = f"Name vLLM's {MOONCAKE} on both nodes (docs/prefill-decode.md). {GUEST_MODE}"
        raise_first([f"vllm-ascend-spec cannot serve the KV connector {name}. {remedy}"])
    elif transfer.kv_connector == MOONCAKE:
        protocol = runtime.current().mooncake_protocol
        transfer.kv_connector_extra_config.setdefault("mooncake_protocol", protocol)


def keep_drafter_whole(settings: Settings, args: "EngineArgs", target: ModelConfig) -> None:
    """Runs a drafter whole on each rank if the nodes' tensor-parallel sizes differ.

    Its KV cache is then the same on all ranks, as the latents of its target are.
    """
    key = "draft_tensor_parallel_size"
    if target.use_mla and len(_stated_sizes(args.kv_transfer_config)) > 1 and key not in settings:
        logger.info("The nodes' tensor-parallel sizes differ, so the drafter runs whole.")
        settings[key] = 1
