"""Quantized GLMs, with MTP and split experts, started as vllm-ascend's tutorials start them."""

import json
from functools import partial
from pathlib import Path

import pytest
import torch

from tests.support import checkpoints, latent, mtp, published, quantized, references
from tests.support.prompts import TINY_PROMPTS
from tests.support.servers import serving

COUNT = 40
GRAPHS = {"cudagraph_capture_sizes": [1, 2, 4, 8, 16], "cudagraph_mode": "FULL_DECODE_ONLY"}
SPECULATION = {"num_speculative_tokens": 3, "method": "mtp", "enforce_eager": True}
VLLM_ASCEND_OPTIONS = {
    "enable_shared_expert_dp": True,
    "ascend_fusion_config": {"fusion_ops_gmmswigluquant": False},
}
FLAGS = [
    "--enable-expert-parallel",
    "--seed=1024",
    "--max-num-batched-tokens=512",
    "--max-num-seqs=2",
    "--quantization=ascend",
    "--trust-remote-code",
    "--gpu-memory-utilization=0.05",
    # The tutorial has no `adaptive_length`. On a busy CPU, the tuner may rightly stop drafting.
    f"--speculative-config={json.dumps(SPECULATION | {'adaptive_length': False})}",
    f"--compilation-config={json.dumps(GRAPHS)}",
    f"--additional-config={json.dumps(VLLM_ASCEND_OPTIONS)}",
]


GLM5_SPECULATION = SPECULATION | {"method": "deepseek_mtp", "adaptive_length": False}
GLM5_OPTIONS = ["enable_dsa_cp", "enable_balance_scheduling", "multistream_overlap_shared_expert"]
GLM5_FLAGS = [
    "--safetensors-load-strategy=prefetch",
    "--api-server-count=1",
    "--enable-expert-parallel",
    "--seed=1024",
    "--tool-call-parser=glm47",
    "--enable-auto-tool-choice",
    "--max-num-seqs=2",
    "--max-num-batched-tokens=512",
    "--trust-remote-code",
    "--gpu-memory-utilization=0.05",
    "--quantization=ascend",
    "--kv-cache-dtype=int8",
    "--attention-config.indexer_kv_dtype=int8",
    '--compilation-config={"cudagraph_mode": "FULL_DECODE_ONLY"}',
    f"--additional-config={json.dumps(dict.fromkeys(GLM5_OPTIONS, True))}",
    f"--speculative-config={json.dumps(GLM5_SPECULATION)}",
]


def easy_to_draft(source, folder):
    """Saves a GLM whose last token mostly decides the next, and whose MTP layer passes it on."""
    config, weights = checkpoints.read(source)
    layer = f"model.layers.{config['num_hidden_layers']}"
    weights["model.embed_tokens.weight"] *= 25 * config["num_hidden_layers"] ** 2
    weights[f"{layer}.eh_proj.weight"] = 10 * torch.eye(128, 256)
    weights[f"{layer}.enorm.weight"] = torch.ones(128)
    weights[f"{layer}.shared_head.norm.weight"] = weights["model.norm.weight"]
    mtp.save(folder, config, weights, beside=source)


def reply(server, prompt, **extra):
    body = {"prompt": prompt, "max_tokens": COUNT, "temperature": 0, "logprobs": 0}
    body |= {"model": "m", "ignore_eos": True, "return_token_ids": True}
    (choice,) = server.post("/v1/completions", body | extra).json()["choices"]
    return choice["token_ids"], choice["logprobs"]["token_logprobs"]


@pytest.mark.slow
@pytest.mark.parametrize(("parallel", "ways"), [("tensor", 2), ("data", 1)])
@pytest.mark.parametrize("family", ["GLM-4-MoE in W8A8", "GLM-5 in W4A8 with int8 caches"])
def test_one_model_has_it_all(family, parallel, ways):
    if "GLM-5" in family:
        floats, layout, flags, split = published.target("glm-5"), "ascend-w4a8", GLM5_FLAGS, "2/4"
    else:
        floats, layout, flags, split = mtp.tiny_glm(), "ascend-static", FLAGS, "6/12"
    name = f"easy-{Path(floats).name}"
    source = checkpoints.cached_folder(name, partial(easy_to_draft, floats), __file__)
    folder = quantized.quantized(source, layout)
    with serving(folder, f"--{parallel}-parallel-size=2", *flags) as server:
        replies = [reply(server, prompt) for prompt in TINY_PROMPTS]
        metrics = server.metrics()
        alone = [reply(server, p, vllm_xargs={"num_speculative_tokens": 0}) for p in TINY_PROMPTS]
        assert f"Local/global number of experts: {split}" in server.log
    assert [tokens for tokens, _ in replies] == [tokens for tokens, _ in alone]
    lines = (line.split() for line in metrics.splitlines() if line.startswith("vllm:"))
    accepted = sum(float(each[-1]) for each in lines if "num_accepted_tokens_total" in each[0])
    assert accepted > COUNT // 2
    texts = [prompt + tokens for prompt, (tokens, _) in zip(TINY_PROMPTS, replies, strict=True)]
    edit = latent.with_int8_caches if "int8 caches" in family else None
    tables = quantized.fake_log_probabilities(source, layout, texts, ways=ways, edit=edit)
    errors, unquantized = (
        sorted(
            abs(float(row[token]) - given)
            for table, (tokens, logprobs) in zip(each, replies, strict=True)
            for row, token, given in zip(table[-COUNT - 1 : -1], tokens, logprobs, strict=True)
        )
        for each in (tables, [references.log_probabilities(source, text) for text in texts])
    )
    # The reference cannot know how the ranks rounded near ties, so a few errors are larger.
    if edit:  # Through four layers and their indexers, a tie spreads to most later tokens.
        assert errors[len(errors) // 2] < unquantized[len(errors) // 2] / 3
    else:
        assert errors[len(errors) * 9 // 10] < 0.01 and errors[-1] < 0.05
