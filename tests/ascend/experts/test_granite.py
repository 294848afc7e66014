"""Granite 3.1 with its real weights, through `vllm serve`."""

import json

import pytest
from transformers import AutoTokenizer

from tests.support import references
from tests.support.servers import serving
from tools.fetch_models import fetch

# No two tests of this group would fit in memory at once.
pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("large models")]
SUFFIX = "--speculative-config=" + json.dumps(
    {"method": "suffix", "num_speculative_tokens": 7, "adaptive_length": False}
)
ASKED = [
    "Repeat exactly: The ferry leaves at nine, and the last one returns at half past six.",
    "Why do leaves change colour in autumn?",
]


@pytest.mark.parametrize(
    "flags",
    [[], [SUFFIX, "--tensor-parallel-size=2", "--enable-expert-parallel"]],
    ids=["plain", "suffix, experts split"],
)
def test_it_gives_transformers_float32_tokens(flags):
    granite, small = fetch("granite"), ["--num-gpu-blocks-override=10", "--max-num-seqs=2"]
    small += ["-cc.decode_cudagraph_capture_request_sizes=[2]"]
    chats = [[{"role": "user", "content": question}] for question in ASKED]
    tokenizer = AutoTokenizer.from_pretrained(granite)
    prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True)["input_ids"]
    request = {"prompt": prompts, "max_tokens": 32, "temperature": 0, "ignore_eos": True}
    with serving(granite, *small, "--max-num-batched-tokens=128", *flags) as server:
        answer = server.post("/v1/completions", request | {"return_token_ids": True}).json()
        accepted = flags and server.status()["accepted_tokens"]
    replies = [choice["token_ids"] for choice in answer["choices"]]
    assert replies == references.greedy(granite, prompts, 32)
    assert not flags or accepted > 10
