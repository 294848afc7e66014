"""GLM-4-MoE in W8A8, with MTP and split experts, started as vllm-ascend's GLM tutorial does."""

import json

import pytest
import torch

from tests.support import checkpoints, mtp, quantized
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


def easy_to_draft(folder):
    """Saves a GLM whose last token mostly decides the next, and whose MTP layer passes it on."""
    config, weights = checkpoints.read(mtp.tiny_glm())
    layer = "model.layers.2"
    weights["model.embed_tokens.weight"] *= 100
    weights[f"{layer}.eh_proj.weight"] = 10 * torch.eye(128, 256)
    weights[f"{layer}.enorm.weight"] = torch.ones(128)
    weights[f"{layer}.shared_head.norm.weight"] = weights["model.norm.weight"]
    mtp.save(folder, config, weights, beside=mtp.tiny_glm())


@pytest.mark.slow
@pytest.mark.parametrize(("parallel", "ways"), [("tensor", 2), ("data", 1)])
def test_one_model_has_it_all(parallel, ways):
    def reply(server, prompt, **extra):
        body = {"prompt": prompt, "max_tokens": COUNT, "temperature": 0, "logprobs": 0}
        body |= {"model": "m", "ignore_eos": True, "return_token_ids": True}
        (choice,) = server.post("/v1/completions", body | extra).json()["choices"]
        return choice["token_ids"], choice["logprobs"]["token_logprobs"]

    source = checkpoints.cached_folder("easy-glm", easy_to_draft, __file__)
    folder = quantized.quantized(source, "ascend-static")
    with serving(folder, f"--{parallel}-parallel-size=2", *FLAGS) as server:
        replies = [reply(server, prompt) for prompt in TINY_PROMPTS]
        metrics = server.metrics()
        alone = [reply(server, p, vllm_xargs={"num_speculative_tokens": 0}) for p in TINY_PROMPTS]
        assert "Local/global number of experts: 6/12" in server.log
    assert [tokens for tokens, _ in replies] == [tokens for tokens, _ in alone]
    lines = (line.split() for line in metrics.splitlines() if line.startswith("vllm:"))
    accepted = sum(float(each[-1]) for each in lines if "num_accepted_tokens_total" in each[0])
    assert accepted > COUNT // 2
    texts = [prompt + tokens for prompt, (tokens, _) in zip(TINY_PROMPTS, replies, strict=True)]
    tables = quantized.fake_log_probabilities(source, "ascend-static", texts, ways=ways)
    errors = sorted(
        abs(float(row[token]) - given)
        for table, (tokens, logprobs) in zip(tables, replies, strict=True)
        for row, token, given in zip(table[-COUNT - 1 : -1], tokens, logprobs, strict=True)
    )
    # The reference cannot know how the ranks rounded near ties, so a few errors are larger.
    assert errors[len(errors) * 9 // 10] < 0.01 and errors[-1] < 0.05
