"""LoRA adapters beside speculation, on vllm-ascend's own runner, in graphs and asynchronously."""

import json
from functools import partial

import pytest
import torch
from safetensors.torch import save_file

from tests.support import inside
from tests.support.vendor_engine import checkpoints, on_vllm_ascend

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("vllm-ascend's adapters")]
# From this rank on, vllm-ascend applies adapters with torch's operators instead of its own.
LORA = {"enable_lora": True, "max_lora_rank": 128, "max_loras": 2, "max_num_seqs": 2}
PROMPT = [48 + (7 * place) % 32 for place in range(24)]


def adapter(folder):
    """Writes an adapter that makes one symbol the answer to four others."""
    layer = "base_model.model.model.layers.1.self_attn.o_proj"
    reads, writes = torch.zeros(8, 4 * 128), torch.zeros(checkpoints.HIDDEN, 8)
    reads[0, :4], writes[:, 0] = 1, 3 * checkpoints.NEXT[9]
    tensors = {f"{layer}.lora_A.weight": reads, f"{layer}.lora_B.weight": writes}
    save_file(tensors, folder / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "r": 8, "lora_alpha": 8, "target_modules": ["o_proj"]}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return str(folder)


def generate(llm, folder, names, salt=None):
    """Sends the prompt once under each adapter's name, or None. All names load the one folder.

    Returns the run, and the rows a request and the LoRA case of each graph that the target ran.
    """
    from vllm.lora.request import LoRARequest

    requests = [name and LoRARequest(name, "ab".index(name) + 1, folder) for name in names]
    manager, graphs = inside.runner(llm).cudagraph_manager, []

    def replay(graph, original=manager.run_fullgraph):
        graphs.append((graph.uniform_token_count, bool(graph.num_active_loras)))
        return original(graph)

    manager.run_fullgraph, llm.generate = replay, partial(llm.generate, lora_request=requests)
    prompt = {"prompt_token_ids": PROMPT} | ({"cache_salt": salt} if salt else {})
    params = {"temperature": 0, "max_tokens": 32, "ignore_eos": True}
    try:
        return inside.generate(llm, [prompt] * len(names), [params] * len(names)), set(graphs)
    finally:
        del manager.run_fullgraph, llm.generate


def captured(llm):
    graphs = inside.runner(llm).cudagraph_manager.graphs
    return {(each.num_reqs, each.uniform_token_count, each.num_active_loras) for each in graphs}


def adapters_in_metrics(llm):
    from prometheus_client import generate_latest

    lines = generate_latest().decode().splitlines()
    return [line for line in lines if line.startswith("vllm:lora_requests_info")]


def test_adapters_reply_as_without_us_while_the_length_changes(tmp_path):
    target, spec, folder = checkpoints.target("qwen3"), checkpoints.spec("qwen3"), adapter(tmp_path)
    with on_vllm_ascend(target, spec, alone=True, **LORA) as engine:
        alone, _ = engine.run(generate, folder, ["a", None])
        theirs = engine.run(captured)
    assert alone.tokens[0] != alone.tokens[1]
    with on_vllm_ascend(target, spec, **LORA) as engine:
        engine.run(inside.dictate_steps, [3, 1, 0, 2])
        mixed, graphs = engine.run(generate, folder, ["a", None])
        plain, plain_graphs = engine.run(generate, folder, [None])
        ours, lines = engine.run(captured), engine.run(adapters_in_metrics)
    assert mixed.tokens == alone.tokens and plain.tokens == alone.tokens[1:]
    assert mixed.accepted > 8
    assert {(rows, True) for rows in (1, 2, 3, 4)} <= graphs
    assert plain_graphs == {(rows, False) for rows in (1, 2, 3, 4)}
    shapes, cases = {each[:2] for each in ours}, {each[2] for each in theirs}
    assert theirs < ours == {(*shape, case) for shape in shapes for case in cases}
    assert any('running_lora_adapters="a"' in line for line in lines)
    assert not any("ascend_spec" in line for line in lines)


def test_a_reply_drafts_only_under_its_own_adapter_and_salt(tmp_path):
    spec = {"method": "suffix", "num_speculative_tokens": 3, "adaptive_length": False}
    spec |= {"suffix_decoding_corpus_tokens": 1024}
    folder = adapter(tmp_path)
    with on_vllm_ascend(checkpoints.target("qwen3"), spec, **LORA) as engine:
        first, other_adapter, other_salt, no_salt, no_salt_again, same = (
            engine.run(generate, folder, [name], salt)[0]
            for name, salt in zip("abaaaa", ("x", "x", "y", None, None, "x"), strict=True)
        )
    assert first.accepted == other_salt.accepted == no_salt.accepted == no_salt_again.accepted
    assert other_adapter.accepted == first.accepted and other_adapter.tokens == first.tokens
    assert same.accepted > first.accepted + 8 and same.tokens == first.tokens
