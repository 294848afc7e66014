"""What vllm-ascend makes of each case, with us or without us. It runs no forward pass.

`python -m tests.support.beside_vllm_ascend CASES OUTCOMES`, under `vendor_engine.environment()`.
"""

import io
import json
import logging
import os
import sys
import tempfile
import traceback
from copy import deepcopy
from importlib import import_module
from pathlib import Path
from types import SimpleNamespace

import torch

from tests.support.vendor_engine import seam

CPU = torch.device("cpu")


def qualified(cls):
    return f"{cls.__module__}.{cls.__name__}"


def resolve(case):
    from vllm import EngineArgs

    case = deepcopy(case)
    os.environ.update(variables := case.pop("env", {}))
    try:
        return EngineArgs(skip_tokenizer_init=True, **case).create_engine_config()
    finally:
        for name in variables:
            del os.environ[name]


def build_request_states(config):
    from vllm.v1.worker.gpu.states import RequestState

    return RequestState(
        max_num_reqs=config.scheduler_config.max_num_seqs,
        max_model_len=config.model_config.max_model_len,
        max_num_batched_tokens=config.scheduler_config.max_num_batched_tokens,
        num_speculative_steps=config.speculative_config.num_speculative_tokens,
        vocab_size=config.model_config.get_vocab_size(),
        device=CPU,
    )


def build_speculator(config):
    from vllm.v1.worker.gpu.states import RequestState
    from vllm_ascend.worker.v2.spec_decode import init_speculator

    return init_speculator(config, CPU, RequestState.__new__(RequestState))


def graph_tables(config, speculator):
    """The managers that its runner builds, after the worker's extension has had its turn."""
    from vllm.utils.import_utils import resolve_obj_by_qualname
    from vllm.v1.attention.backend import AttentionCGSupport
    from vllm_ascend.attention.attention_v1 import AscendAttentionBackend
    from vllm_ascend.worker.v2.aclgraph_utils import ModelAclGraphManager

    runner = SimpleNamespace(speculator=speculator, device=CPU, max_num_reqs=1)
    runner.update_stream = speculator.update_stream = None
    # What `set_attn` would note from the loaded layers.
    speculator.attn_groups = [[SimpleNamespace(backend=AscendAttentionBackend)]]
    speculator.attn_cg_support = SimpleNamespace(min_cg_support=AttentionCGSupport.ALWAYS)
    runner._get_num_drafted_and_verified = runner.load_model = runner.add_requests = print
    runner.capture_model = runner.execute_model = runner.sample = runner.sample_tokens = print
    runner.vllm_config, runner.speculative_config = config, config.speculative_config
    runner.req_states = build_request_states(config)
    mode, managers = config.compilation_config.cudagraph_mode, {}

    def initialize_kv_cache():
        query_lens = config.get_decode_cudagraph_query_lens(config.uniform_decode_query_len)
        managers["target"] = ModelAclGraphManager(config, CPU, mode, query_lens, runner)
        speculator.init_cudagraph_manager(mode)
        managers.update({n: m for n, m in vars(speculator).items() if n.endswith("graph_manager")})

    runner.initialize_kv_cache = initialize_kv_cache
    if extension := config.parallel_config.worker_extension_cls:
        worker = SimpleNamespace(model_runner=runner, vllm_config=config)
        resolve_obj_by_qualname(extension).init_worker_extension(worker)
    runner.initialize_kv_cache()
    return {
        name: sorted(
            {(d.num_reqs, d.uniform_token_count) for t in manager._decode_descs.values() for d in t}
        )
        for name, manager in managers.items()
        if manager is not None
    }


def build_scheduler(config):
    from vllm.v1 import kv_cache_interface as kv
    from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager
    from vllm.v1.structured_output import StructuredOutputManager

    from vllm_ascend_spec.speculation.config import LengthControl, length_control

    size = config.cache_config.block_size
    spec = kv.AttentionSpec(block_size=size, num_kv_heads=1, head_size=64, dtype=torch.float16)
    group = kv.KVCacheGroup(
        {"layer": spec}, kv.ManagerConfig(FullAttentionManager, FullAttentionManager.Params()), size
    )
    cache = kv.KVCacheConfig(64, [], [group], hash_block_size=size, cache_hit_alignment_tokens=size)
    config.cache_config.num_gpu_blocks = cache.num_blocks
    scheduler = config.scheduler_config.get_scheduler_cls()(
        vllm_config=config,
        kv_cache_config=cache,
        structured_output_manager=StructuredOutputManager(config),
        block_size=size,
        hash_block_size=size,
        collect_stats=True,
    )
    if length_control(config) is LengthControl.TUNED:  # Left alone, the tuner follows the clock.
        scheduler.planner.tuner.dictate([3, 1, 2, 0])
    return scheduler


def drafts_scheduled(scheduler, caps, arrivals=()):
    """Each request's drafts in 40 steps, whose outputs accept every one. At each step in
    `arrivals`, a request joins that has one token left to compute."""
    from vllm import SamplingParams
    from vllm.v1.outputs import DraftTokenIds, ModelRunnerOutput
    from vllm.v1.request import Request

    for index, cap in enumerate(caps):
        extra = None if cap is None else {"num_speculative_tokens": cap}
        params = SamplingParams(max_tokens=400, ignore_eos=True, extra_args=extra)
        scheduler.add_request(Request(f"{index} of {caps}", [1, 2, 3], params, None))
    steps = []
    for number in range(40):
        if number in arrivals:
            scheduler.add_request(Request(f"late {number}", [1], params, None))
        step = scheduler.schedule()
        assert sum(step.num_scheduled_tokens.values()) == step.total_num_scheduled_tokens
        ids = list(step.num_scheduled_tokens)
        steps.append([len(step.scheduled_spec_decode_tokens.get(each, ())) for each in ids])
        tokens = [[5] * (1 + drafts) for drafts in steps[-1]]
        scheduler.update_from_output(step, ModelRunnerOutput(req_ids=ids, sampled_token_ids=tokens))
        if not scheduler.scheduler_config.async_scheduling:
            drafts = [[-1] * step.num_spec_tokens_to_schedule for _ in ids]
            scheduler.update_draft_token_ids(DraftTokenIds(ids, drafts))
    return steps[1:]


def outcome(case):
    from vllm.config import set_current_vllm_config

    from vllm_ascend_spec.speculation.config import length_control

    depth = case.pop("depth", "graphs")
    config = resolve(case)
    spec, compilation = config.speculative_config, config.compilation_config
    config.__post_init__()  # as the engine does again
    found = {
        "scheduler": config.scheduler_config.scheduler_cls,
        "context": config.model_config.max_model_len,
    }
    if spec is None:
        return found
    found |= {
        "length": spec.num_speculative_tokens,
        "keeps_replies": bool(spec.suffix_decoding_max_cached_requests),
        "token_counts": compilation.cudagraph_capture_sizes,
    }
    if control := length_control(config):
        found["length_control"] = control.name
    found["asks_for"] = spec.speculator_config.speculator_class
    if depth == "settings":
        return found
    with set_current_vllm_config(config):
        speculator = build_speculator(config)
        found["speculator"] = qualified(type(speculator))
        found["graphs"] = graph_tables(config, speculator)
    if depth == "steps":
        scheduler = build_scheduler(config)
        found["scheduler_bases"] = list(map(qualified, type(scheduler).__mro__))
        found["steps"] = drafts_scheduled(scheduler, [None, None])
        found["joined_steps"] = drafts_scheduled(build_scheduler(config), [None], range(2, 40, 3))
        found["capped_steps"] = drafts_scheduled(build_scheduler(config), [None, 1, 0])
    return found


def join_a_world_of_one():
    from vllm.distributed import parallel_state

    torch.distributed.init_process_group(
        "gloo", f"file://{tempfile.mktemp()}", world_size=1, rank=0
    )
    alone = SimpleNamespace(is_first_rank=True, is_last_rank=True, world_size=1, rank_in_group=0)
    parallel_state._PP = parallel_state._TP = alone


def install_the_seam():
    """It is built on our own back end. That is then forgotten, so the product's import shows."""
    seam.install()
    seam._formulas = lambda table: {}  # Nothing computes here.
    for name in [name for name in sys.modules if name.startswith("vllm_ascend_spec.ascend")]:
        del sys.modules[name]
    del sys.modules["vllm_ascend_spec"].ascend


def main(cases, outcomes):
    install_the_seam()
    from vllm.model_executor.models import registry
    from vllm.plugins import load_general_plugins

    import_module("vllm.v1.worker.worker_base")  # which loads the plugins in a worker
    load_general_plugins()
    if "VLLM_PLUGINS" not in os.environ:
        import_module("vllm_ascend_spec.guest.worker")  # as vLLM does before it makes a worker
    unpatched = [name for name in sys.modules if name.startswith("vllm.v1.worker.")]
    registry._run_in_subprocess = lambda inspect: inspect()  # much quicker than a new process
    join_a_world_of_one()
    from vllm_ascend.worker.v2.spec_decode import _UPSTREAM_TO_ASCEND_SPECULATOR

    found = {"table": {"classes": list(_UPSTREAM_TO_ASCEND_SPECULATOR.values())}}
    found["imports"] = {"modules": sorted(unpatched)}
    resolve({"model": "dense"})  # the first configuration sets logging up anew
    for name, case in json.loads(Path(cases).read_text()).items():
        handler = logging.StreamHandler(log := io.StringIO())
        logging.getLogger("vllm.ascend_spec").addHandler(handler)
        try:
            found[name] = outcome(case)
        except Exception:
            found[name] = {"refused": traceback.format_exc()}
        found[name]["log"] = log.getvalue()
        logging.getLogger("vllm.ascend_spec").removeHandler(handler)
    found["our modules"] = [name for name in sys.modules if name.startswith("vllm_ascend_spec.")]
    Path(outcomes).write_text(json.dumps(found))


if __name__ == "__main__":
    main(*sys.argv[1:])
