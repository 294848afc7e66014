"""upstream.py reaches past vLLM's extension points. Each test holds while its reason does."""

import ast
import dataclasses
import inspect
from importlib import import_module
from pathlib import Path

import pytest

import vllm_ascend_spec
from vllm_ascend_spec import upstream

RUNNER = "vllm.v1.worker.gpu."
# Function -> (a vLLM module, words in it that show the reason).
REASONS = {
    "wrap_decode_query_lens": ("vllm.config.vllm", "k + num_new_sampled_tokens: batch_size"),
    "decorate": (RUNNER + "model_runner", "(draft_tokens != -1).sum("),
    "choose_graph_shapes": (RUNNER + "cudagraph_utils", "decode_cudagraph_capture_shapes("),
    "wrap_engine_args": ("vllm.engine.arg_utils", "self.create_speculative_config("),
    "replace_builtin_methods": (RUNNER + "spec_decode.speculator_config", "_CONFIG_BY_METHOD"),
    "tensor_parallel_group": ("vllm.distributed.parallel_state", "return _TP"),
    "standing_in": ("vllm.triton_utils.dispatcher", "setattr("),
    "allow_lookup_speculators_without_triton": (
        RUNNER + "spec_decode.ngram.speculator",
        "if not HAS_TRITON",
    ),
    "redirect_torch": (RUNNER + "cudagraph_utils", "torch.cuda.CUDAGraph()"),
    "copy_instead_of_mapping_host_memory": (RUNNER + "buffer_utils", "is_uva_available()"),
    "replace_block_tables": (RUNNER + "block_table", "data_ptr()"),
    "replace_graph_capture": ("vllm.distributed.parallel_state", "CudaCommunicator"),
    "uncompile_embedding_mask": (
        "vllm.model_executor.layers.vocab_parallel_embedding",
        "@torch.compile(",
    ),
    "allow_mixed_pages_in_one_group": (
        "vllm.v1.core.kv_cache_planning",
        "if not layout.is_block_compact or",
    ),
    "complete_triton_ascend": ("vllm.triton_utils", "triton.experimental"),
    "attach_report": ("vllm.v1.metrics.stats", "waiting_lora_adapters"),
    "detach_report": ("vllm.v1.metrics.stats", "waiting_lora_adapters"),
}


def test_every_reach_has_its_reason_in_vllms_source():
    defined = inspect.getmembers(upstream, inspect.isfunction)
    assert {name for name, f in defined if f.__module__ == upstream.__name__} == set(REASONS)
    for name, (module, words) in REASONS.items():
        assert words in inspect.getsource(import_module(module)), name


def test_vllm_still_refuses_to_register_a_built_in_name():
    from vllm.v1.worker.gpu.spec_decode.speculator_config import register_speculative_method

    with pytest.raises(ValueError, match="ngram"):
        register_speculative_method("ngram", "some.Config")


def test_the_statistics_still_have_no_field_for_a_plugin():
    from vllm.v1.metrics.stats import SchedulerStats

    assert not [f for f in dataclasses.fields(SchedulerStats) if "plugin" in f.name]
    stats = SchedulerStats(waiting_lora_adapters={"theirs": 1})
    upstream.attach_report(stats, {"steps": 2})
    assert upstream.detach_report(stats) == {"steps": 2}
    assert stats.waiting_lora_adapters == {"theirs": 1}


def test_only_the_device_package_imports_torch_npu():
    root, importers = Path(vllm_ascend_spec.__file__).parent, set()
    for path in root.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import | ast.ImportFrom) and "torch_npu" in ast.unparse(node):
                importers.add(str(path.relative_to(root)))
    assert importers == {"device/npu.py"}


def test_another_vllm_version_gets_one_line(monkeypatch):
    monkeypatch.setattr(vllm_ascend_spec, "VLLM_VERSION", "0.1.0")
    with pytest.raises(SystemExit, match=r"\A.* needs vLLM 0\.1\.0 and found 0\.35\.0.*\Z"):
        vllm_ascend_spec.register_speculation()


def test_a_guest_on_another_vllm_version_stands_aside(monkeypatch):
    from vllm_ascend_spec import settings
    from vllm_ascend_spec.device import detect

    monkeypatch.setattr(vllm_ascend_spec, "VLLM_VERSION", "0.1.0")
    monkeypatch.setattr(detect, "rival_platforms", lambda: {"ascend": True})
    monkeypatch.setattr(settings, "install", pytest.fail)
    assert vllm_ascend_spec.register_speculation() is vllm_ascend_spec.register_platform() is None
