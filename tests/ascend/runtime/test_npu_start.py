"""The traps between `vllm serve` and an NPU's first token."""

import json
import sys
from pathlib import Path

import pytest
import torch

from tests.support import inside, recurrent, references, tiny_heads, vendor, vendor_operators
from tests.support.checkpoints import tiny
from tests.support.engines import Engine
from tests.support.prompts import TINY_PROMPTS
from tests.support.servers import serving
from vllm_ascend_spec import upstream
from vllm_ascend_spec.ascend import runtime
from vllm_ascend_spec.ascend.runtime import npu_process
from vllm_ascend_spec.ascend.runtime.emulator import streams
from vllm_ascend_spec.ascend.runtime.npu import require_operator_package

TARGET, CPU = "small-vocabulary", torch.device("cpu")
OWN, SHARED, EXPAND = npu_process.ALLOCATOR, "PYTORCH_ALLOC_CONF", "expandable_segments:True"


def prepared(environ, graphs=True, npu_in_use=False, sleeps=False):
    return environ, list(npu_process.prepare(environ, graphs, npu_in_use, sleeps))


@pytest.mark.parametrize(
    ("given", "graphs", "left"), [("2", True, "1"), ("2", False, "2"), ("0", True, "0")]
)
def test_the_task_queue_is_one_that_can_capture(given, graphs, left):
    environ, notes = prepared({"TASK_QUEUE_ENABLE": given}, graphs)
    assert environ["TASK_QUEUE_ENABLE"] == left and len(notes) == (given != left)


def test_a_process_that_used_the_npu_spawns_and_no_other_has_to():
    method = "VLLM_WORKER_MULTIPROC_METHOD"
    environ, (note,) = prepared({method: "fork"}, npu_in_use=True)
    assert environ[method] == "spawn" and "__main__" in note
    assert method not in prepared({})[0]


@pytest.mark.parametrize(
    ("given", "right"),
    [
        ({}, {OWN: EXPAND}),
        ({OWN: "page_size:1g"}, {OWN: f"page_size:1g,{EXPAND}"}),
        ({OWN: "expandable_segments:False"}, None),
        ({OWN: "page_size:1g, max_split_size_mb:128"}, None),
        ({OWN: "garbage_collection_threshold:0.8"}, None),
        ({SHARED: "page_size:1g"}, {SHARED: f"page_size:1g,{EXPAND}"}),
    ],
)
def test_the_allocator_expands_unless_torch_npu_would_refuse(given, right):
    assert prepared(dict(given)) == (right or given, [])


def test_sleep_mode_has_no_expandable_segments():
    assert npu_process.ALLOCATOR not in prepared({}, sleeps=True)[0]
    given = {npu_process.ALLOCATOR: "expandable_segments:True,base_addr_aligned_kb:16"}
    environ, (warning,) = prepared(given, sleeps=True)
    assert environ[npu_process.ALLOCATOR] == "base_addr_aligned_kb:16"
    assert "--enable-sleep-mode" in warning


def test_an_allocator_that_cannot_capture_is_refused_only_with_graphs():
    given = {OWN: f"pin_memory_{EXPAND}"}
    with pytest.raises(ValueError, match="--enforce-eager"):
        prepared(given)
    assert prepared(given, graphs=False)[0] == {OWN: f"pin_memory_{EXPAND},{EXPAND}"}


def test_the_engines_arguments_prepare_the_process_for_their_graphs(monkeypatch):
    from vllm import EngineArgs

    asked = []
    monkeypatch.setattr(
        runtime.current(), "prepare_process", lambda graphs, sleeps: asked.append(graphs) or []
    )
    for eager in (False, True):
        EngineArgs(tiny(TARGET), enforce_eager=eager).create_engine_config()
    assert asked == [True, False]


def test_a_missing_operator_package_is_named():
    vendor_operators.define()
    require_operator_package(CPU)
    # On this device the operator is known, and yields no result.
    with pytest.raises(RuntimeError, match=r"Ascend-cann-910b-ops.*torch-npu said: .*meta"):
        require_operator_package(torch.device("meta"))


@pytest.mark.slow
def test_with_a_triton_that_cannot_compile_the_server_serves_and_names_the_cause():
    # The real Triton-Ascend, with no CANN behind it.
    env = {"ASCEND_SPEC_KERNELS": "triton", "TRITON_INTERPRET": "0"}
    env["PYTHONPATH"] = str(vendor.compiler_folder())
    flag = f"--speculative-config={json.dumps(tiny_heads.spec('draft_model'))}"
    with serving(tiny(TARGET), flag, **env) as server:
        request = {"prompt": TINY_PROMPTS[0], "temperature": 0, "max_tokens": 12}
        extra = {"ignore_eos": True, "return_token_ids": True}
        reply = server.client.completions.create(model="m", **request, extra_body=extra)
        assert server.status()["speculating"]
        (cause,) = (line for line in server.log.splitlines() if "in place of the fused" in line)
    assert "plain torch operators" in cause and "because" in cause and "Triton" in cause
    assert [reply.choices[0].token_ids] == references.greedy(tiny(TARGET), TINY_PROMPTS[:1], 12)


@pytest.mark.parametrize("name", ["eagle", pytest.param("mlp_speculator", marks=pytest.mark.slow)])
def test_start_up_profiles_every_verified_row_and_sets_memory_aside_for_graphs(name):
    def take_notes():
        from vllm.v1.worker.gpu_worker import Worker

        from vllm_ascend_spec.ascend.runner import AscendRunner
        from vllm_ascend_spec.ascend.sampler import FusedSampler

        Worker.notes = notes = {}

        def note(cls, method, what):
            original = getattr(cls, method)

            def noting(*args):
                result = original(*args)
                notes[method] = what(args, result)
                return result

            setattr(cls, method, noting)

        note(FusedSampler, "dummy_run", lambda args, result: len(args[1]))
        note(Worker, "determine_available_memory", lambda args, result: result)
        note(AscendRunner, "profile_cudagraph_memory", lambda args, result: result)

    def read_notes(llm):
        core = llm.llm_engine.engine_core.engine_core
        kept = core.available_gpu_memory_for_kv_cache
        return (
            core.model_executor.driver_worker.notes,
            kept,
            len(inside.runner(llm).cudagraph_manager.graphs),
        )

    spec = tiny_heads.spec(name) | {"adaptive_length": True}
    options = {"gpu_memory_utilization": 0.3, "max_num_seqs": 256, "before_start": take_notes}
    options["max_num_batched_tokens"] = 2048
    options["compilation_config"] = {"decode_cudagraph_capture_request_sizes": [1]}
    with Engine(tiny(TARGET), spec, whole_start=True, **options) as engine:
        notes, for_the_cache, graphs = engine.run(read_notes)
        run = engine.generate(TINY_PROMPTS[:1], max_tokens=12, ignore_eos=True)
    assert notes["dummy_run"] == 256 * 5
    assert notes["profile_cudagraph_memory"] >= (graphs - 1) * 2**20 > 0  # vLLM's least for each
    assert for_the_cache == notes["determine_available_memory"] - notes["profile_cudagraph_memory"]
    assert run.tokens == references.greedy(tiny(TARGET), TINY_PROMPTS[:1], 12)


def ask_vllm_for_its_stream_first():
    from vllm.utils import torch_utils

    torch_utils._current_stream_tls.value = streams.MAIN_STREAM


def test_graphs_are_captured_even_if_vllm_has_already_noted_the_default_stream():
    with Engine(tiny(TARGET), before_start=ask_vllm_for_its_stream_first, max_num_seqs=1) as engine:
        assert engine.run(lambda llm: len(inside.runner(llm).cudagraph_manager.graphs)) > 3


def test_a_process_groups_device_is_the_one_that_the_worker_claimed():
    def device_indices(worker):
        from vllm.distributed import get_tp_group

        return worker.local_rank, get_tp_group().device.index

    options = {"device_ids": [2], "late_env": {"HOST_VISIBLE_DEVICES": "0,1,2"}}
    with Engine(tiny(TARGET), enforce_eager=True, **options) as engine:
        assert engine.run(lambda llm: llm.collective_rpc(device_indices)) == [(0, 2)]


def note_queries_of_devices():
    import triton

    class Driver:
        def __getattr__(self, name):
            triton.asked_by.add(Path(sys._getframe(1).f_code.co_filename).parent.parent.name)
            return getattr(real, name)

    real, triton.runtime.driver, triton.asked_by = triton.runtime.driver, Driver(), set()


def folders_that_asked(llm):
    assert "vllm.third_party.flash_linear_attention.ops" in sys.modules
    return sys.modules["triton"].asked_by


@pytest.mark.slow
@pytest.mark.parametrize("is_guarded", [True, False])
def test_a_recurrent_model_asks_triton_about_no_device_as_it_is_imported(is_guarded):
    def prepare():
        note_queries_of_devices()
        if not is_guarded:
            upstream.import_linear_attention_without_devices = lambda: None

    options = {"enforce_eager": True, "max_num_seqs": 1, "max_num_batched_tokens": 16}
    options |= {"env": {"ASCEND_SPEC_KERNELS": "triton"}, "before_start": prepare}
    with Engine(recurrent.tiny(recurrent.DENSE), **options) as engine:
        assert ("flash_linear_attention" in engine.run(folders_that_asked)) != is_guarded
