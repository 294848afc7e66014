"""Each reach past vLLM's extension points has a test that holds only while vLLM needs it.

Most leave the reach out and watch an engine go wrong. Only a new release can change their outcome,
so those are slow tests.
"""

import dataclasses
import inspect
import os
import re
import subprocess
import sys
from contextlib import nullcontext
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
import torch
from vllm.config import CacheConfig, VllmConfig

from tests.support import (
    ablation,
    copies,
    inside,
    published,
    references,
    split,
    tiny_heads,
    trainer,
    vendor,
)
from tests.support.checkpoints import tiny
from tests.support.drafting import GREEDY, PROMPTS
from tests.support.engines import Engine, EngineError
from tests.support.forking import user_environment
from tests.support.guests import guest
from tests.support.releases import before_0_36
from tests.support.servers import SMALL, free_port, serving
from tests.support.vendor_engine import checkpoints as vendor_checkpoints
from tests.support.vendor_engine import on_vllm_ascend
from vllm_ascend_spec import upstream
from vllm_ascend_spec.upstream.reloading import Reloaded

TARGET, NGRAM = "small-vocabulary", tiny_heads.spec("ngram")
TESTED = {"vllm_version_problem"}  # which reaches for nothing
TWO_RANKS = {"tensor_parallel_size": 2, "worker_cls": "tests.support.ablation.Worker"}
# A graph that missed a launch would sample nothing, and the reply would never end.
EAGER_TRITON = {"env": {"ASCEND_SPEC_KERNELS": "triton"}, "enforce_eager": True}
slow = pytest.mark.slow


def reason_for(*names):
    TESTED.update(names)
    return lambda test: test


def without(name):
    def leave_out():
        os.environ["LEFT_OUT"] = name  # for workers in other processes
        ablation.leave_out()

    return leave_out


# Reach -> what the engine needs to show it, and words of its failure.
FAILURES = {
    "wrap_engine_args": ({}, "adaptive_length"),
    "allow_lookup_speculators_without_triton": ({}, "Triton"),
    "replace_block_tables": ({}, "block_table.py"),
    "redirect_torch": ({}, "accelerator|CUDA|NVIDIA"),
    "replace_graph_capture": (TWO_RANKS, "WorkerProc|Worker failed"),
    "around_interpreted_launches": (EAGER_TRITON, "CANN's source"),
}


@slow
@reason_for(*FAILURES)
@pytest.mark.parametrize("name", FAILURES)
def test_no_engine_serves_without(name):
    options, words = FAILURES[name]
    with (
        pytest.raises(EngineError, match=words),
        Engine(tiny(TARGET), NGRAM, before_start=without(name), **options) as engine,
    ):
        engine.generate([[7, 8, 9]])


def graph_shapes(llm):
    return {
        (g.num_reqs, g.uniform_token_count) for g in inside.runner(llm).cudagraph_manager.graphs
    }


@slow
@reason_for("wrap_decode_query_lens")
def test_vllm_captures_one_length():
    spec, start = NGRAM | {"adaptive_length": True}, without("wrap_decode_query_lens")
    with guest(spec, before_start=start) as engine:
        assert {rows for _, rows in engine.run(graph_shapes)} == {5}


@slow
@reason_for("choose_graph_shapes")
def test_vllm_gives_every_length_the_same_sizes():
    sizes = {"decode_cudagraph_capture_request_sizes": [5, 6, 7]}
    spec, start = NGRAM | {"adaptive_length": True}, without("choose_graph_shapes")
    with guest(spec, before_start=start, compilation_config=sizes) as engine:
        assert engine.run(graph_shapes) >= {(n, rows) for n in (5, 6, 7) for rows in range(1, 6)}


@slow
@reason_for("upload_to_one_buffer")
def test_vllm_moves_a_requests_settings_from_under_a_graph():
    with Engine(tiny(TARGET), NGRAM, before_start=without("upload_to_one_buffer")) as engine:
        replies = [
            engine.generate([[7, 8, 9]], max_tokens=20, temperature=1, seed=seed).tokens
            for seed in (1, 1, 2, 1, 3, 1)
        ]
    assert not replies[0] == replies[1] == replies[3] == replies[5]


@slow
@reason_for("decorate")
def test_vllms_runner_counts_filler_as_drafts():
    with guest(NGRAM, before_start=without("decorate")) as engine:
        run = engine.generate([[9, 8, 7]], max_tokens=2)
    assert run.tokens[0][0] not in (9, 8, 7) and run.drafted == 4


@slow
@reason_for("tensor_parallel_group")
def test_vllm_splits_a_drafter_like_its_target_whatever_was_asked():
    def parts(worker):
        return worker.model_runner.speculator.model.model.layers[0].self_attn.qkv_proj.tp_size

    spec = tiny_heads.spec("draft_model") | {"draft_tensor_parallel_size": 1}
    options = TWO_RANKS | {"before_start": without("tensor_parallel_group")}
    with Engine(tiny(TARGET), spec, **options) as engine:
        assert engine.run(lambda llm: llm.collective_rpc(parts)) == [2, 2]


@slow
@reason_for("complete_triton_ascend")
def test_vllm_does_not_import_beside_triton_ascend():
    env = user_environment(PYTHONPATH=str(vendor.compiler_folder()), CUDA_VISIBLE_DEVICES="")
    command = [sys.executable, "-c", "import vllm.triton_utils"]
    subprocess.run(
        [*command[:2], "import vllm.platforms as p; p.current_platform; " + command[2]],
        env=env,
        check=True,
    )
    alone = subprocess.run(command, env=env | {"VLLM_PLUGINS": ""}, capture_output=True, text=True)
    assert "triton.experimental" in alone.stderr and alone.returncode


@reason_for("replace_builtin_method")
def test_vllm_refuses_to_register_a_built_in_name():
    from vllm.v1.worker.gpu.spec_decode.speculator_config import register_speculative_method

    with pytest.raises(ValueError, match="ngram"):
        register_speculative_method("ngram", "some.Config")


@slow
@reason_for("temporarily_replaced")
def test_a_registered_kernel_cannot_be_taken_back():
    def rebinds_for_good(llm):
        from vllm.triton_utils.dispatcher import register_kernels
        from vllm.v1.worker.gpu.sample import output

        original = output._compact_sampling_mask_kernel
        handle = register_kernels({f"{output.__name__}.{original.__name__}": lambda: None})
        return handle, output._compact_sampling_mask_kernel is original

    with Engine(tiny(TARGET)) as engine:
        assert engine.run(rebinds_for_good) == (None, False)


@reason_for("copy_instead_of_mapping_host_memory")
def test_vllm_takes_a_platform_that_pins_for_one_that_reads_host_memory(monkeypatch):
    from vllm.utils import platform_utils

    from vllm_ascend_spec.ascend import runtime

    monkeypatch.setattr(runtime.current(), "can_pin_memory", True)
    platform_utils.is_pin_memory_available.cache_clear()
    try:
        assert platform_utils.is_uva_available.__wrapped__()
    finally:
        platform_utils.is_pin_memory_available.cache_clear()


@reason_for("uncompile_embedding_mask")
def test_a_split_embedding_compiles_when_it_is_first_called():
    from vllm.model_executor.layers.vocab_parallel_embedding import get_masked_input_and_mask

    with (
        torch.compiler.set_stance("fail_on_recompile"),
        pytest.raises(RuntimeError, match="compil"),
    ):
        get_masked_input_and_mask(torch.arange(4), 0, 2, 0, 4, 4)


@reason_for("attach_report", "detach_report")
def test_the_statistics_take_no_new_field_and_our_counts_leave_the_engine_all_the_same():
    from vllm.v1.metrics.stats import SchedulerStats
    from vllm.v1.serial_utils import MsgpackDecoder, MsgpackEncoder

    stats = SchedulerStats(num_kv_fetch_reqs_by_stage={"theirs": 1})
    upstream.attach_report(stats, {"steps": 2})
    with pytest.raises(AttributeError):
        stats.of_a_plugin = {"steps": 2}
    arrived = MsgpackDecoder(SchedulerStats).decode(MsgpackEncoder().encode(stats))
    assert upstream.detach_report(arrived) == {"steps": 2}
    assert arrived == SchedulerStats(num_kv_fetch_reqs_by_stage={"theirs": 1})


@slow
@reason_for("check_sampling_params")
def test_vllm_lets_a_request_end_the_engine():
    with (
        Engine(tiny("whole-vocabulary"), before_start=without("check_sampling_params")) as engine,
        pytest.raises(EngineError, match="Too many logit bias tokens"),
    ):
        engine.generate([[7]], logit_bias=dict.fromkeys(range(1025), 1))


@slow
@reason_for("add_engine_method")
def test_no_method_of_the_engine_takes_a_call_to_its_scheduler():
    def finds(llm):
        core = llm.llm_engine.engine_core.engine_core
        return [name for name in dir(type(core)) if "spec" in name or "rpc" in name]

    with Engine(tiny(TARGET), NGRAM, before_start=without("add_engine_method")) as engine:
        assert engine.run(finds) == ["collective_rpc"]  # which reaches only the workers


@slow
@before_0_36  # which ends them itself
@reason_for("end_open_requests_at_shutdown")
def test_vllm_leaves_a_request_waiting_at_shutdown():
    script = """
import asyncio, sys, vllm
from vllm.v1.engine.async_llm import AsyncLLM
from tests.support.vendor_engine import checkpoints as vendor_checkpoints
from tests.support.vendor_engine import on_vllm_ascend
from vllm_ascend_spec import upstream
upstream.end_open_requests_at_shutdown = lambda: None

async def main():
    engine = AsyncLLM.from_engine_args(vllm.AsyncEngineArgs(sys.argv[1], enforce_eager=True))
    replies = engine.generate("a", vllm.SamplingParams(max_tokens=999, ignore_eos=True), "one")
    await anext(replies)
    engine.shutdown(timeout=0)
    while True:
        await asyncio.wait_for(anext(replies), 5)

asyncio.run(main())
"""
    command = [sys.executable, "-c", script, tiny(TARGET)]
    result = subprocess.run(command, env=user_environment(), capture_output=True, text=True)
    assert "\nTimeoutError" in result.stderr


@reason_for("after_processing_inputs", "read_predictions", "report_predictions")
def test_vllm_knows_no_prediction():
    from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest

    messages, prediction = [{"role": "user", "content": "a"}], {"type": "content", "content": "b"}
    request = ChatCompletionRequest(messages=messages, prediction=prediction)
    assert request.model_extra == {"prediction": prediction}
    assert request.to_sampling_params(1, {}).extra_args is None


@slow
@reason_for("accept_predictions")
def test_vllms_requests_drop_or_refuse_openais_object():
    script = """
import pydantic, pytest
from vllm.entrypoints.anthropic.protocol import AnthropicMessagesRequest
from vllm.entrypoints.openai.responses.protocol import ResponsesRequest

given, messages = {"prediction": {"content": "b"}}, [{"role": "user", "content": "a"}]
request = AnthropicMessagesRequest(model="m", messages=messages, max_tokens=1, **given)
assert not hasattr(request, "prediction")
with pytest.raises(pydantic.ValidationError):
    ResponsesRequest(input="a", vllm_xargs=given)
"""
    subprocess.run([sys.executable, "-c", script], env=user_environment(), check=True)


@slow
@reason_for("check_sleep")
def test_vllm_stays_paused_when_a_worker_cannot_sleep():
    with Engine(tiny(TARGET), enforce_eager=True, before_start=without("check_sleep")) as engine:
        with pytest.raises(EngineError):
            engine.run(lambda llm: llm.sleep())
        assert engine.run(lambda llm: llm.llm_engine.engine_core.engine_core.is_scheduler_paused())


@slow
@reason_for("after_collective_rpc")
def test_vllm_serves_the_old_weights_prefixes_after_a_reload(tmp_path):
    prompts, start = [list(range(200))], without("after_collective_rpc")
    with Engine(tiny(TARGET), enforce_eager=True, before_start=start) as engine:
        engine.generate(prompts, max_tokens=1)
        engine.run(trainer.reload, trainer.trained_further(tiny(TARGET), tmp_path / "new"))
        assert engine.generate(prompts, max_tokens=1).outputs[0].num_cached_tokens


@slow
@reason_for("settle_reloaded_layer")
def test_vllm_overwrites_the_rest_of_a_layer_that_was_sent_in_part():
    def leave_out():
        upstream.settle_reloaded_layer = lambda layer: Reloaded.WHOLE

    with Engine(tiny(TARGET), enforce_eager=True, before_start=leave_out) as engine:
        before = engine.generate(PROMPTS, **GREEDY).tokens
        engine.run(trainer.send_in_buckets, tiny(TARGET), only="q_proj")  # the same weights
        assert engine.generate(PROMPTS, **GREEDY).tokens != before


@slow
@reason_for("check_mooncake_peers")
def test_mooncakes_connector_splits_our_blocks_wrongly_between_unequal_ranks():
    start = {"before_start": without("check_mooncake_peers")}
    with split.engines(tiny(TARGET), None, TWO_RANKS | start, enforce_eager=True) as nodes:
        run = nodes.generate(PROMPTS, **GREEDY)
    assert [reason for _, _, reason, _ in run.endings] == ["length", "length"]
    assert run.tokens != references.greedy(tiny(TARGET), PROMPTS, GREEDY["max_tokens"])


@reason_for("align_mooncake_regions")
def test_mooncakes_connector_registers_memory_wherever_it_starts():
    from vllm.distributed.kv_transfer.kv_connector.v1.mooncake import mooncake_connector

    regions = mooncake_connector.MooncakeConnectorWorker._memory_regions
    assert "align" not in inspect.getsource(regions)
    worker = SimpleNamespace(_memory_regions=lambda starts, lengths: (starts, lengths))
    upstream.align_mooncake_regions(SimpleNamespace(connector_worker=worker), 16)
    assert worker._memory_regions([20, 64], [13, 16]) == ([16, 64], [32, 16])


@reason_for("report_after_drafting")
def test_vllm_records_a_steps_end_before_the_drafter_runs():
    """tests/ascend/transfer/test_engines.py checks the order that the reach brings about."""
    from vllm.v1.worker.gpu.model_runner import GPUModelRunner

    source = inspect.getsource(GPUModelRunner.sample_tokens)
    assert source.index("AsyncOutput(") < source.index("speculator.propose(")


def vllm_command_without(name, folder):
    (program := folder / "vllm").write_text(
        f"#!{sys.executable}\n"
        "from vllm.entrypoints.cli.main import main\n"
        "from vllm_ascend_spec import upstream\n"
        f"upstream.{name} = lambda *args: None\n"
        "if __name__ == '__main__': main()\n"
    )
    program.chmod(0o755)
    return program


# Reach -> a flag with which the server cannot start, and words of its last exception.
BURIED = {
    "watch_logged_failures": ("--kv-cache-memory-bytes=100000", "See root cause above"),
    "report_uncaught_errors": ("--spec-method=ngram", "needs num_speculative_tokens"),
}


@slow
@reason_for(*BURIED)
@pytest.mark.parametrize("name", BURIED)
def test_vllms_server_ends_a_failed_start_with_a_traceback(name, tmp_path):
    flag, words = BURIED[name]
    command = [vllm_command_without(name, tmp_path), "serve", tiny(TARGET), flag]
    command += ["--host=127.0.0.1", f"--port={free_port()}", "--enforce-eager", *SMALL]
    output = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    printed = subprocess.run(command, env=user_environment(), timeout=300, **output).stdout
    assert words in printed.rpartition("Traceback")[2] and "Traceback" in printed, printed
    assert "Cannot start" not in printed


@slow
@reason_for("exit_with_the_engine")
def test_vllms_server_exits_with_0_when_its_engine_dies(tmp_path):
    program = vllm_command_without("exit_with_the_engine", tmp_path)
    with serving(tiny(TARGET), "--enforce-eager", program=program) as server:
        children = psutil.Process(server.process.pid).children()
        next(child for child in children if "EngineCore" in child.name()).kill()
        assert server.process.wait(timeout=60) == 0


@reason_for("with_prediction_counts", "receive_prediction_counts")
def test_a_requests_metrics_lose_any_field_of_ours_on_their_way():
    from vllm.v1.engine import EngineCoreOutput
    from vllm.v1.serial_utils import MsgpackDecoder, MsgpackEncoder

    from vllm_ascend_spec.speculation.scheduler.request_counts import PredictionMetrics

    sent = EngineCoreOutput("a", [1], spec_decode_metrics=PredictionMetrics(2))
    arrived = MsgpackDecoder(EngineCoreOutput).decode(MsgpackEncoder().encode(sent))
    assert not hasattr(arrived.spec_decode_metrics, "accepted_prediction_tokens")


@slow
@reason_for("around_weight_loading")
def test_vllm_drops_a_bias_that_the_config_does_not_announce():
    model, start = (
        published.in_format("ModelSlim W8A8_MIX, smoothed"),
        without("around_weight_loading"),
    )
    with Engine(model, enforce_eager=True, before_start=start) as engine:
        assert (
            engine.run(lambda llm: inside.runner(llm).model.model.layers[0].mlp.gate_up_proj.bias)
            is None
        )


@slow
@reason_for("edit_hf_overrides")
def test_vllm_drops_the_base_along_with_the_scaling_that_is_overridden():
    script = """
from transformers import Qwen3Config
from vllm.config import ModelConfig

config = Qwen3Config(rope_theta=1e6)
ModelConfig._apply_dict_overrides(config, {"rope_parameters": {"rope_type": "yarn"}})
assert "rope_theta" not in config.rope_parameters
"""
    subprocess.run([sys.executable, "-c", script], env=user_environment(), check=True)


@reason_for("check_streamed_input")
def test_no_hook_sees_whether_a_request_will_be_resumed():
    from vllm.platforms.interface import Platform

    given = list(inspect.signature(Platform.validate_request).parameters)
    assert given == ["processed_inputs", "params"]


@reason_for("check_media")
def test_vllm_blames_the_model_for_an_image():
    from vllm.multimodal.registry import MultiModalRegistry

    text_alone = SimpleNamespace(is_multimodal_model=False, served_model_name="Qwen3.5")
    with pytest.raises(ValueError, match=r"Qwen3\.5 is not a multimodal model"):
        inspect.unwrap(MultiModalRegistry.create_processor)(MultiModalRegistry(), text_alone)


@reason_for("read_flag_with")
def test_vllms_parser_refuses_settings_in_the_quotes_that_a_container_leaves_on():
    from vllm.engine.arg_utils import AsyncEngineArgs, get_kwargs
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    given = ["--speculative-config", "'{}'"]
    parser = FlexibleArgumentParser()
    parser.add_argument("--speculative-config", **get_kwargs(VllmConfig)["speculative_config"])
    with pytest.raises(SystemExit):
        parser.parse_args(given)
    ours = AsyncEngineArgs.add_cli_args(FlexibleArgumentParser())
    assert ours.parse_args(given).speculative_config == {}


@reason_for("temporarily")
def test_a_field_is_swapped_back_after_a_failure_and_a_renamed_one_is_an_error():
    cache = CacheConfig(sliding_window=8)
    with pytest.raises(KeyError), upstream.temporarily(cache, sliding_window=None):
        raise KeyError(cache.sliding_window)
    assert cache.sliding_window == 8
    with pytest.raises(AttributeError), upstream.temporarily(cache, window=None):
        pass


@reason_for("add_worker_extension")
def test_vllm_takes_one_worker_extension():
    from vllm.config import ParallelConfig

    names = [field.name for field in dataclasses.fields(ParallelConfig)]
    assert [name for name in names if "extension" in name] == ["worker_extension_cls"]
    with pytest.raises(ValueError, match="worker_extension_cls"):
        ParallelConfig(worker_extension_cls=["one.Extension", "another.Extension"])


@reason_for("make_speculator_a_lone_rank")
def test_vllm_has_no_setting_for_a_drafter_without_data_parallelism():
    from vllm.config import SpeculativeConfig

    names = [field.name for field in dataclasses.fields(SpeculativeConfig)]
    assert "draft_tensor_parallel_size" in names
    assert not [name for name in names if "data_parallel" in name]


@slow
@reason_for("replace_layer_class")
def test_vllms_minimax_builds_its_own_attention():
    def attention_module(llm):
        return type(inside.runner(llm).model.model.layers[0].self_attn).__module__

    start = without("replace_layer_class")
    with Engine(
        tiny("minimax-m2"), before_start=start, enforce_eager=True, short_cuts=True
    ) as engine:
        assert engine.run(attention_module).startswith("vllm.")


@slow
@reason_for("around_drafter_loading")
def test_vllm_starts_a_head_that_lacks_a_matrix(tmp_path):
    head = published.edited(tiny_heads.head("eagle3"), tmp_path, remove=["fc.weight"])
    spec = tiny_heads.spec("eagle3") | {"model": head}
    guest(spec, enforce_eager=True, before_start=without("around_drafter_loading")).close()
    with pytest.raises(EngineError, match=r"no weights for model\.fc\.weight"):
        guest(spec, enforce_eager=True)


@reason_for("replace_unquantized_methods")
def test_of_the_unquantized_methods_only_that_of_experts_can_be_registered():
    from vllm.model_executor.custom_op import CustomOp, PluggableLayer
    from vllm.model_executor.layers.fused_moe import UnquantizedFusedMoEMethod
    from vllm.model_executor.layers.linear import UnquantizedLinearMethod
    from vllm.model_executor.layers.vocab_parallel_embedding import UnquantizedEmbeddingMethod

    methods = UnquantizedFusedMoEMethod, UnquantizedLinearMethod, UnquantizedEmbeddingMethod
    assert [issubclass(each, CustomOp | PluggableLayer) for each in methods] == [True, False, False]


@reason_for("away_from_the_job")
def test_resolving_a_configuration_asks_this_machine_about_the_job():
    from vllm import EngineArgs
    from vllm.config import ParallelConfig
    from vllm.model_executor.models.registry import _LazyRegisteredModel

    parallel = inspect.getsource(ParallelConfig.__post_init__)
    assert all(ask in parallel for ask in ("get_open_ports_list(", "device_count()", '["RANK"]'))
    assert "get_ip()" in inspect.getsource(inspect.unwrap(EngineArgs.create_engine_config))
    assert "_run_in_subprocess(" in inspect.getsource(_LazyRegisteredModel)


@reason_for("choose_scheduler_late")
def test_vllm_ascend_overwrites_the_schedulers_name_and_reads_it_back():
    package = Path(vendor.vllm_ascend_folder(), "vllm_ascend")
    assert ".scheduler_cls = _get_recompute_scheduler_cls(" in (package / "platform.py").read_text()
    assert 'getattr(scheduler_config, "scheduler_cls"' in (package / "utils.py").read_text()


@reason_for("added_to_dp_exchange")
def test_vllms_exchange_between_ranks_has_no_room_for_a_plugins_values():
    from vllm.v1.worker.gpu.dp_utils import sync_cudagraph_and_dp_padding as exchange

    source = inspect.getsource(exchange)
    assert re.search(r"tensor = torch.zeros\(\d+, dp_size, dtype=torch.int32", source)
    assert source.count("get_dp_group().cpu_all_reduce_(tensor)") == 1


def with_a_lookup_on_vllm_ascend(left_out):
    def leave_out():
        setattr(upstream, left_out, lambda *args: nullcontext())

    spec = vendor_checkpoints.spec("qwen3") | {"with_lookup": True}
    spec |= {"suffix_decoding_corpus_tokens": 64}
    return on_vllm_ascend(vendor_checkpoints.target("qwen3"), spec, before_start=leave_out)


@slow
@reason_for("limit_draft_steps")
def test_vllm_ascends_head_makes_a_pass_for_each_row_of_the_widest_step():
    with with_a_lookup_on_vllm_ascend("limit_draft_steps") as engine:
        engine.run(inside.dictate_steps, [3])
        assert engine.run(copies.passes_of_the_head, [50, 51]) == 15


@slow
@reason_for("reporting_suffix_matches")
def test_the_suffix_kernels_keep_their_match_to_themselves():
    def what_they_left(llm):
        worker = llm.llm_engine.engine_core.engine_core.model_executor.driver_worker
        lookup = worker.draft_mixer.lookup.proposer
        return int(lookup.scratch.max()), int(lookup.last_bucket.max())

    with with_a_lookup_on_vllm_ascend("reporting_suffix_matches") as engine:
        engine.run(inside.dictate_steps, [3])
        engine.generate([list(vendor_checkpoints.ALPHABET)], max_tokens=6)
        best_match, bucket = engine.run(what_they_left)
    assert best_match > 0 > bucket


@reason_for("scanning_only")
def test_vllm_ascend_launches_a_program_for_each_column_of_the_suffix_kernels_scratch():
    kernels = vendor.vllm_ascend_folder() / "vllm_ascend/ops/triton/spec_decode"
    assert "[(num_reqs, scratch_ptr.shape[1])]" in (kernels / "suffix_local_scan.py").read_text()


@reason_for("before_the_scheduler_is_built", "after_the_workers_warm_up")
def test_a_scheduler_is_given_nothing_that_leads_to_the_workers():
    from vllm.v1.core.sched.scheduler import Scheduler
    from vllm.v1.engine.core import EngineCore

    assert "executor" not in str(inspect.signature(Scheduler)).lower()
    start = inspect.getsource(inspect.unwrap(EngineCore.__init__))
    assert start.index("self._initialize_kv_caches(") < start.index("get_scheduler_cls(")


@reason_for("as_in_warm_up", "warm_up_blocks")
def test_vllms_warm_up_cannot_be_told_which_steps_to_run():
    from vllm.v1.worker.gpu.warmup import warmup_kernels

    arguments = list(inspect.signature(warmup_kernels).parameters)
    assert arguments == ["model_runner", "worker_execute_model", "worker_sample_tokens"]


@reason_for("give_mla_graphs_their_own_rows")
def test_vllm_ascends_mla_gives_every_graph_the_ceilings_rows():
    """tests/guest/vllm_ascend/test_lengths.py leaves the patch out, and watches it go wrong."""
    source = (vendor.vllm_ascend_folder() / "vllm_ascend/attention/mla_v1.py").read_text()
    assert "eagle_spec_multiple = self.speculative_config.num_speculative_tokens + 1" in source


@reason_for("as_current_stream")
def test_vllm_keeps_the_first_stream_that_it_sees(monkeypatch):
    from vllm.utils import torch_utils

    monkeypatch.setattr(torch_utils._current_stream_tls, "value", None, raising=False)
    for stream in ("first", "second"):
        monkeypatch.setattr(torch.cuda, "current_stream", lambda stream=stream: stream)
        assert torch_utils.current_stream() == "first"


@reason_for("import_linear_attention_without_devices")
def test_vllms_linear_attention_asks_about_every_device_as_it_is_imported():
    """tests/ascend/runtime/test_npu_start.py leaves the reach out, and watches it ask."""
    from vllm.third_party.flash_linear_attention.ops import cumsum, utils

    assert re.search(r"(?m)^\w+ = .*check_shared_mem\(\)", inspect.getsource(cumsum))
    assert "device_count()" in inspect.getsource(utils.get_all_max_shared_mem)


@reason_for("end_engine_quietly")
def test_vllms_engine_raises_a_failure_again_after_it_has_logged_it():
    from vllm.v1.engine.core import EngineCoreProc

    source = inspect.getsource(EngineCoreProc.run_engine_core)
    assert re.search(r"failed to start.*?raise( e)?\n", source, re.DOTALL)


@reason_for("read_hidden_states_with")
def test_the_connector_of_hidden_states_indexes_around_a_slice_and_always_pins():
    from vllm.distributed.kv_transfer.kv_connector.v1 import example_hidden_states_connector

    source = inspect.getsource(example_hidden_states_connector)
    assert "kv_cache[slot_mapping // block_size, :, slot_mapping % block_size]" in source
    assert "pin_memory=True" in source


def test_every_reach_has_its_test():
    assert {name for name, _ in inspect.getmembers(upstream, callable)} == TESTED


@slow
@reason_for("indexers_built_as")
def test_vllms_sparse_attention_builds_its_own_indexer():
    def leave_out():
        upstream.indexers_built_as = lambda indexer: nullcontext()

    with pytest.raises(EngineError, match=r"Indexer\.forward\(\) takes"):
        Engine(published.target("glm-5"), before_start=leave_out, enforce_eager=True).close()
