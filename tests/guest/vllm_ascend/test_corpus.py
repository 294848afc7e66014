"""A corpus drafts around the speculators of vllm-ascend, and around vLLM's own as on CUDA."""

import random

import pytest

from tests.support import corpora, inside, references, tiny_heads
from tests.support.checkpoints import tiny
from tests.support.copies import replies
from tests.support.engines import EngineError
from tests.support.guests import TARGET, guest
from tests.support.prompts import TINY_PROMPTS
from tests.support.vendor_engine import checkpoints, on_vllm_ascend
from vllm_ascend_spec.speculation.config import spec_config
from vllm_ascend_spec.speculation.tuner.sources import Source

pytestmark = pytest.mark.slow
K, COUNT = 3, 48
PROMPTS = [random.Random(size).choices(checkpoints.ALPHABET, k=size) for size in (20, 140)]
SEEDED = {"temperature": 1, "seed": 5}


def bytes_counted_as_weights(llm):
    return inside.runner(llm).model_memory_usage


@pytest.mark.parametrize("family", ["deepseek", "qwen3.5"])
def test_it_outdrafts_the_head_but_leaves_a_seeded_request_alone(tmp_path, family):
    model, spec = checkpoints.target(family), checkpoints.spec(family)
    with on_vllm_ascend(model, spec, alone=True) as engine:
        alone = engine.generate(PROMPTS, max_tokens=COUNT, ignore_eos=True)
        seeded = engine.generate(PROMPTS[:1], max_tokens=20, ignore_eos=True, **SEEDED)
        weights = engine.run(bytes_counted_as_weights)
    # The last document makes the corpus far larger than anything that differs between two starts.
    documents = [*alone.tokens, PROMPTS[0] + seeded.tokens[0], [400, 401] * 2**18]
    with on_vllm_ascend(model, spec | corpora.write(tmp_path / "a.jsonl", documents)) as engine:
        engine.run(inside.dictate_steps, [15])
        outcome = replies(engine, PROMPTS[1:], COUNT, salt="a")
        both = replies(engine, PROMPTS, COUNT)
        ours = replies(engine, PROMPTS[:1], 20, **SEEDED)
        size = engine.run(lambda llm: spec_config(llm.llm_engine.vllm_config).corpus.device_bytes)
        counted = engine.run(bytes_counted_as_weights) - weights
    assert outcome.tokens == alone.tokens[1:] and both.tokens == alone.tokens
    assert outcome.accepted(Source.CORPUS) > COUNT // 2
    assert both.tokens_a_step > alone.tokens_a_step
    # A recurrent state has a copy for each row, so there a copy is as long as the head's draft.
    assert sum(map(bool, outcome.run.accepted_by_position)) == (K if family == "qwen3.5" else 15)
    assert ours.tokens == seeded.tokens and ours.drafted(Source.CORPUS) == 0
    assert counted >= size > 2**21


def test_it_drafts_beside_suffix_decoding_on_two_ranks(tmp_path):
    model = checkpoints.target("qwen3")
    right = references.greedy(model, PROMPTS[:1], COUNT)
    spec = checkpoints.spec("qwen3", "suffix") | corpora.write(tmp_path / "a.jsonl", right)
    spec |= {"adaptive_length": False, "suffix_decoding_corpus_tokens": 1024}
    with on_vllm_ascend(model, spec, tensor_parallel_size=2) as engine:
        outcome = replies(engine, PROMPTS[:1], COUNT, salt="a")
    assert outcome.tokens == right and outcome.accepted(Source.CORPUS) > COUNT // 2


@pytest.mark.xdist_group("guests")
def test_on_cuda_it_drafts_unless_verification_is_lossy(tmp_path):
    right = references.greedy(tiny(TARGET), TINY_PROMPTS, 26)
    spec = tiny_heads.spec("eagle") | corpora.write(tmp_path / "a.jsonl", right)
    with guest(spec | {"adaptive_length": False}) as engine:
        outcome = replies(engine, TINY_PROMPTS, 26)
    assert outcome.tokens == right and outcome.accepted(Source.CORPUS) > 26
    with pytest.raises(EngineError, match=r"corpus cannot be used here, because .*lossy"):
        guest(spec | {"rejection_sample_method": "synthetic", "synthetic_acceptance_length": 2})
