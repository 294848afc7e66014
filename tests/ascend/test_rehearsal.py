"""In a rehearsal the CPU back end takes an NPU's code path, and fails where an NPU would."""

import pytest
import torch

from tests.support import inside, references, tiny_heads
from tests.support.checkpoints import tiny
from tests.support.drafting import generate_among_nans
from tests.support.engines import Engine, EngineError
from tests.support.prompts import TINY_PROMPTS
from vllm_ascend_spec.ascend.attention.paged.metadata import Group
from vllm_ascend_spec.ascend.attention.paged.zeroing import BlockZeroer
from vllm_ascend_spec.ascend.ops import choice
from vllm_ascend_spec.ascend.ops.fallbacks import corpus
from vllm_ascend_spec.ascend.ops.verify import noise

TARGET = "small-vocabulary"


def path_taken(llm):
    """Generates one reply, and returns what differs between a rehearsal and the short cuts."""
    runner = inside.runner(llm)
    rows = []
    worker = llm.llm_engine.engine_core.engine_core.model_executor.driver_worker
    prepare = runner.prepare_inputs

    def noting(output, *args, **kwargs):
        rows.append(output.total_num_scheduled_tokens)
        return prepare(output, *args, **kwargs)

    warmed_up = bool(runner.step_counts)
    runner.prepare_inputs = noting
    inside.generate(llm, [[7, 8, 9]], [{"max_tokens": 9, "logit_bias": {5: 100}}])
    return {
        "asynchronous": runner.scheduler_config.async_scheduling,
        "graphs": sorted({graph.num_reqs for graph in runner.cudagraph_manager.graphs}),
        "profiled": hasattr(worker, "available_kv_cache_memory_bytes"),
        "warmed up under the audit": warmed_up,
        "kernels": choice.current().name,
        # The reply is all 5s. The lookup finds no draft token after the first, and then it does.
        "rows": rows[:3],
    }


@pytest.mark.parametrize("short_cuts", [False, True])
def test_one_setting_turns_every_short_cut_off(short_cuts):
    spec = tiny_heads.spec("ngram")
    options = {"short_cuts": short_cuts, "whole_start": True, "max_num_seqs": 40}
    with Engine(tiny(TARGET), spec, **options) as engine:
        assert engine.run(path_taken) == {
            "asynchronous": not short_cuts,
            "graphs": [1] if short_cuts else [1, 2, 4, 8, 16, 32, 40],
            "profiled": not short_cuts,
            "warmed up under the audit": not short_cuts,
            "kernels": "CPP" if short_cuts else "TORCH",
            "rows": [3, 1, 5] if short_cuts else [3, 5, 5],
        }


def hide_the_first_key():
    """Leaves the row at position 0 with no key to attend to."""
    make_mask = Group._mask

    def faulty_mask(self, window, causal):
        hidden = make_mask(self, window, causal)
        return hidden | (torch.arange(hidden.shape[-1], device=hidden.device) == 0)

    Group._mask = faulty_mask


def shift_in_the_gumbel_noise():
    """Computes the same bits with `>>`, which runs on the AICPU."""
    noise._high_bits = lambda words, dropped: (words >> dropped) & (2 ** (32 - dropped) - 1)


def scatter_reduce_in_the_corpus():
    """Adds a `scatter_reduce` of integers, which torch_npu runs on the host."""
    last_of_each = corpus._last_of_each

    def faulty_last_of_each(cells, wanted):
        cells.scatter_reduce(0, torch.arange(len(cells), device=cells.device), cells, "amax")
        return last_of_each(cells, wanted)

    corpus._last_of_each = faulty_last_of_each


# Words of the expected error -> a function that plants the fault in the engine's process.
FAULTS = {
    "fully masked": hide_the_first_key,
    "right_shift": shift_in_the_gumbel_noise,
    "to the host and back": scatter_reduce_in_the_corpus,
}


@pytest.mark.parametrize("words", FAULTS)
def test_a_fault_that_only_the_chip_would_show_fails_an_engine(words):
    spec = tiny_heads.spec("suffix") | {"share_replies": True}
    with (
        pytest.raises(EngineError, match=f"ContractError.*{words}"),
        Engine(tiny(TARGET), spec, max_num_seqs=4, before_start=FAULTS[words]) as engine,
    ):
        engine.generate([[7, 8, 9]] * 3, [{"max_tokens": n} for n in (3, 9, 9)], temperature=1)


# A sliding window frees blocks in the middle of a reply, and a drafter has pages of another size.
NAN_PROMPTS = [[3, 4, 5, 6] * 90, [9, 8, 7] * 41, *TINY_PROMPTS[1:]]
NAN_OPTIONS = {"enable_prefix_caching": False, "max_num_seqs": 4, "max_num_batched_tokens": 256}


@pytest.mark.parametrize(
    ("target", "drafter"), [("mistral", None), ("qwen2", None), ("other-llama", "qwen3")]
)
def test_a_nan_in_a_freed_block_or_in_the_null_block_changes_no_reply(target, drafter):
    spec = tiny_heads.spec("draft_model" if drafter else "ngram")
    spec |= {"model": tiny(drafter)} if drafter else {}
    with Engine(tiny(target), spec, **NAN_OPTIONS) as engine:
        run = engine.run(generate_among_nans, NAN_PROMPTS, 12)
    assert run.tokens == references.greedy(tiny(target), NAN_PROMPTS, 12)


@pytest.mark.parametrize(
    "fault",
    [
        lambda: setattr(BlockZeroer, "zero_block_ids", lambda self, blocks: None),
        lambda: setattr(Group, "_own_blocks", lambda self: self.block_table.contiguous()),
    ],
    ids=["freed", "null"],
)
def test_without_either_defence_the_nan_is_found(fault):
    spec = tiny_heads.spec("ngram")
    with (
        Engine(tiny("mistral"), spec, before_start=fault, **NAN_OPTIONS) as engine,
        pytest.raises(EngineError, match="multiplied by zero"),
    ):
        engine.run(generate_among_nans, NAN_PROMPTS, 12)
