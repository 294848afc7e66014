"""Puts together what start-up would do with the arguments of `vllm serve`."""

import json
import logging
import sys
from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager
from copy import deepcopy
from logging.handlers import BufferingHandler

from vllm.config import ModelConfig, SpeculativeConfig, VllmConfig
from vllm.logger import configure_logging_from_args

from vllm_ascend_spec import detection, environment, upstream
from vllm_ascend_spec.logs import logger
from vllm_ascend_spec.speculation.backend import Settings
from vllm_ascend_spec.speculation.catalog import Method
from vllm_ascend_spec.speculation.config import spec_config
from vllm_ascend_spec.speculation.methods.mtp.layers import mtp_layer_of
from vllm_ascend_spec.tools import mode
from vllm_ascend_spec.tools.explain import Explanation, features, graphs, missing_files, startup
from vllm_ascend_spec.tools.explain.flags import parse

_MTP: Settings = {"method": Method.MTP.value, "num_speculative_tokens": 3}
_LOOKUP: Settings = {"method": Method.SUFFIX.value}


def explain(arguments: list[str]) -> Explanation:
    """Raises a ValueError or an OSError if it cannot tell, as for flags that do not parse."""
    # Some of start-up's checks apply only to vLLM's own command.
    with upstream.temporarily(sys, argv=["vllm", "serve", *arguments]):
        flags = parse(arguments)
        configure_logging_from_args(flags)
        platform = detection.device_name() or detection.platform_name()
        found = Explanation(flags.model, mode.name(), platform)
        if flags.config:
            found.warnings.append(f"vLLM ignores --config={flags.config}. Write it with a space.")
        found.refusals += startup.server_refusals(flags)
        found.not_checked += missing_files.unset_dependent_flags(flags)
        try:
            with _noting_warnings(found.warnings):
                config = startup.resolve(flags)
        except startup.Refused as first:
            refusals, is_complete = startup.every_refusal(flags, first)
            found.refusals += refusals
            if not is_complete:
                found.not_checked.append(
                    "Start-up cannot go on past a refusal, so more may follow."
                )
        if found.refusals:
            _describe_refusals(found)
        elif config.speculative_config is None:
            _describe_plain_decoding(found, flags, config)
        else:
            _describe_speculation(found, flags, config)
    found.not_checked += _left_to_the_device()
    return found


@contextmanager
def _noting_warnings(warnings: list[str]) -> Iterator[None]:
    """Adds the warnings that this package logs in the block to the list."""
    handler, level = BufferingHandler(capacity=sys.maxsize), logger.level
    logger.addHandler(handler)
    logger.setLevel(min(logging.WARNING, logger.getEffectiveLevel()))
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)
        logged = (each.getMessage() for each in handler.buffer if each.levelno >= logging.WARNING)
        warnings += dict.fromkeys(logged)


def _describe_refusals(found: Explanation) -> None:
    count = len(found.refusals)
    found.verdict = f"`vllm serve` would refuse to start, for {count} reason{'s' * (count > 1)}."
    if found.mode == "alone":
        from vllm_ascend_spec.ascend.refusals import without_advice  # A guest must not import it.

        found.refusals, advice = without_advice(found.refusals)
        found.verdict = "\n".join([found.verdict, *advice])


def _describe_speculation(found: Explanation, flags: Namespace, config: VllmConfig) -> None:
    ours, drafter = spec_config(config), config.speculative_config.draft_model_config
    found.starts = found.speculating = True
    found.verdict = "`vllm serve` would speculate."
    found.method = ours.method
    if drafter is not None and drafter.model != config.model_config.model:
        found.drafter = drafter.model
        found.not_checked += missing_files.unread_weights(drafter.model)
    elif ours.method == Method.MTP and not _lists_an_mtp_layer(config.model_config):
        found.warnings.append(
            "The checkpoint's config lists no MTP layer, so loading one may fail."
        )
    found.method_draft_length, found.max_draft_length = ours.method_k, ours.max_k
    found.features = features.of(config)
    platforms = graphs.platform_batch_sizes(flags, config) if found.mode == "guest" else {}
    found.graphs = graphs.side_by_side(graphs.batch_sizes(config), platforms)


def _describe_plain_decoding(found: Explanation, flags: Namespace, config: VllmConfig) -> None:
    """Says what would turn speculation on: the checkpoint's MTP layer, or else a lookup."""
    found.starts = True
    found.verdict = "`vllm serve` would start with speculation off."
    offer, suggested = "The checkpoint's config lists no MTP layer. For a lookup, add", _LOOKUP
    if _lists_an_mtp_layer(config.model_config):
        offer, suggested = "The checkpoint's config lists an MTP layer. To draft with it, add", _MTP
    try:
        startup.resolve_with(flags, dict(suggested))
    except startup.Refused as refused:
        found.warnings.append(f"Method {suggested['method']} would be refused: {refused}")
    else:
        found.suggested_config = dict(suggested)
        found.verdict += f"\n{offer} --speculative-config '{json.dumps(suggested)}'"


def _lists_an_mtp_layer(model: ModelConfig) -> bool:
    as_drafter = SpeculativeConfig.hf_config_override(deepcopy(model.hf_config))
    count = getattr(as_drafter, "n_predict", None)
    if count is None and (layer := mtp_layer_of(model.hf_config)):
        count = layer.default_count
    return bool(count)


def _left_to_the_device() -> Iterator[str]:
    yield "What only the devices show: their number, their memory, and the capture of graphs."
    if detection.device_name() != "host":
        return
    if environment.rehearsal():
        yield (
            "Two choices in which a rehearsal differs from an NPU, which refuses float32 and has "
            "room for more recurrent states."
        )
    else:
        yield (
            "An NPU's choices, since this answer is for the CPU back end. For those, set "
            "ASCEND_SPEC_DEVICE=npu. For guest mode, run this where vllm-ascend is installed."
        )
