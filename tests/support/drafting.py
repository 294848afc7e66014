"""What the tests of drafters on the tiny models share."""

from collections import defaultdict

import torch

from tests.support import blocks, inside, methods, references, tiny_heads
from tests.support.methods import K


def count_reference_drafts(spec, target, run):
    """Compares each draft with the reference's, which has no KV cache that could fall behind."""
    compared = 0
    for output, reply, drafts in zip(run.outputs, run.tokens, run.drafts, strict=True):
        text = output.prompt_token_ids + reply
        for length, found in drafts.items():
            if length + methods.K <= len(text):
                assert found == references.drafts(spec, text, length, target)[: len(found)], length
                compared += len(found)
    return compared


SPEC = tiny_heads.spec("mtp")
GREEDY = {"temperature": 0, "max_tokens": 24, "ignore_eos": True}
PROMPTS = [[(7 * place + 3) % 509 for place in range(150)], [9, 8, 7]]
FEW_GRAPHS = {"compilation_config": {"decode_cudagraph_capture_request_sizes": [2]}}


def assert_right(target, run, prompts=PROMPTS, spec=SPEC):
    assert run.tokens == references.greedy(target, prompts, 24)
    assert count_reference_drafts(spec, target, run) >= 4 * K * len(prompts)


def note_drafts(worker):
    worker.drafts = defaultdict(dict)
    if worker.model_runner.speculator:
        inside.record_drafts(worker.model_runner, worker.drafts)


def generate_among_nans(llm, prompts, count):
    """Generates greedily, filling every free block and the null block with NaN before each step."""
    engine = llm.llm_engine
    step = engine.step
    pool = inside.scheduler(llm).kv_cache_manager.block_pool

    def poisoning():
        free = [0, *(block.block_id for block in pool.free_block_queue.get_all_free_blocks())]
        for cache in inside.runner(llm).kv_caches:
            cache[free] = torch.nan
        return step()

    engine.step = poisoning
    params = {"temperature": 0, "max_tokens": count, "ignore_eos": True}
    return inside.generate(llm, prompts, [params] * len(prompts))


def spec_of(layout, **own):
    method, count = layout.split()[-1], {"num_speculative_tokens": K, "adaptive_length": False}
    return {"method": method, "model": blocks.tiny(layout)} | count | own
