"""Lists the decode graphs of a configuration, by asking the tuner's model of a step."""

from argparse import Namespace
from collections import defaultdict

from vllm import AsyncEngineArgs
from vllm.config import VllmConfig

from vllm_ascend_spec.speculation.backend import current_backend
from vllm_ascend_spec.speculation.catalog import ADAPTIVE_LENGTH, OUR_OPTIONS
from vllm_ascend_spec.speculation.config import LengthControl, changes_length, spec_config
from vllm_ascend_spec.speculation.settings import sources
from vllm_ascend_spec.tools.explain import Graphs, startup

Sizes = dict[int, list[int]]  # A draft length -> the batch sizes that have a graph for it.


def batch_sizes(config: VllmConfig) -> Sizes:
    """Returns the graphs on which the target verifies a batch whose drafts have one length."""
    model, ours = current_backend().step_model(config), spec_config(config)
    lengths = {}
    # A shorter draft may be padded onto a longer one's graph, so the longest comes last.
    for k in range(ours.max_k + 1):
        for requests in range(1, config.scheduler_config.max_num_seqs + 1):
            forward, _ = model.shape(requests, k, requests * k, min(k, ours.method_k), False)
            if not forward.eager:
                lengths[forward] = k
    sizes = defaultdict(list)
    for forward, k in sorted(lengths.items()):
        sizes[k].append(forward.requests)
    return dict(sizes)


def platform_batch_sizes(flags: Namespace, config: VllmConfig) -> Sizes:
    """Returns the graphs that the platform captures for the same flags without our settings."""
    ours = spec_config(config)
    if ours.max_k != ours.method_k:  # A lookup has changed this config's ceiling and graph sizes.
        settings = sources.gather(AsyncEngineArgs.from_cli_args(flags), lambda _: None) or {}
        theirs = {key: value for key, value in settings.items() if key not in OUR_OPTIONS}
        config = startup.resolve_with(flags, theirs | {ADAPTIVE_LENGTH: False})
    if not changes_length(config):
        return batch_sizes(config)
    with startup.supposing(config, length_control=LengthControl.FIXED):
        return batch_sizes(config)


def side_by_side(ours: Sizes, platforms: Sizes) -> list[Graphs]:
    return [Graphs(k, ours.get(k, []), platforms.get(k, [])) for k in sorted({*ours, *platforms})]
