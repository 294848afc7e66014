"""What every proposer promises."""

from dataclasses import replace

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from tests.support import inside
from tests.support.methods import K
from tests.support.prompts import CYCLE, EIGHT
from vllm_ascend_spec.ascend.runtime.emulator.audit import Call
from vllm_ascend_spec.proposers import NO_DRAFT, Proposer

GREEDY = {"temperature": 0, "max_tokens": 12, "ignore_eos": True}


def describe(llm):
    proposer = inside.runner(llm).speculator
    nearest = next(base for base in type(proposer).__mro__ if base.__module__.startswith("vllm."))
    return isinstance(proposer, Proposer), proposer.name.value, nearest.__name__


VLLMS_SPECULATORS = {
    "ngram": "NgramGPUSpeculator",
    "suffix": "SuffixSpeculator",
    "draft_model": "StandaloneARSpeculator",
    "eagle": "EagleSpeculator",
    "eagle3": "EagleSpeculator",
    "mlp_speculator": "DraftModelSpeculator",
    "mtp": "MTPSpeculator",
    "dflash": "DFlashSpeculator",
    "dspark": "DSparkSpeculator",
}


def test_the_runner_holds_our_proposer_on_an_upstream_speculator(method, engine):
    assert engine.run(describe) == (True, method, VLLMS_SPECULATORS[method])


class LargestAllocation(TorchDispatchMode):
    bytes = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        call = Call(func, args, kwargs or {})
        given = {id(tensor.untyped_storage()) for tensor in call.inputs}
        for tensor in call.outputs:
            if id(tensor.untyped_storage()) not in given:
                self.bytes = max(self.bytes, tensor.nbytes)
        return call.result


def largest_allocations(llm):
    """In the profiling run and in a step that fills the token budget and every slot."""
    runner, largest = inside.runner(llm), {}

    def measured(hook):
        original, mode = getattr(runner.speculator, hook), LargestAllocation()

        def run(step):
            with mode:
                result = original(step)
            largest[hook] = mode.bytes
            return result

        setattr(runner.speculator, hook, run)

    measured("dummy_run"), measured("generate_token_ids")
    audits, runner.audits = runner.audits, False
    try:
        runner.profile_run()
        prompts = [[100 + request] * (runner.max_num_tokens // 4) for request in range(4)]
        inside.generate(llm, prompts, [GREEDY] * 4)
    finally:
        runner.audits = audits
        del runner.speculator.dummy_run, runner.speculator.generate_token_ids
    return largest


def test_dummy_run_covers_the_largest_real_step(cramped):
    largest = cramped.run(largest_allocations)
    assert largest["dummy_run"] >= largest["generate_token_ids"] > 0


def generate_between_dummy_runs(llm, prompts):
    engine = llm.llm_engine
    step = engine.step

    def stepping():
        caches = [cache[1:8].clone() for cache in inside.runner(llm).kv_caches[-2:]]
        llm.collective_rpc("execute_dummy_batch")
        for before, cache in zip(caches, inside.runner(llm).kv_caches[-2:], strict=True):
            assert torch.equal(before, cache[1:8])
        return step()

    engine.step = stepping
    try:
        return inside.generate(llm, prompts, [GREEDY] * len(prompts))
    finally:
        del engine.step


def test_dummy_run_leaves_no_state_behind(cramped):
    prompts, runs = [CYCLE, EIGHT[6]], []
    for generate in (
        generate_between_dummy_runs,
        lambda llm, p: inside.generate(llm, p, [GREEDY] * 2),
    ):
        cramped.run(inside.use_corpus, True)
        runs.append(cramped.run(generate, prompts))
    assert (runs[0].tokens, runs[0].drafts) == (runs[1].tokens, runs[1].drafts)
    assert runs[0].accepted


def proposals(llm):
    """Each real step's counts of samples and its drafts, and the drafts of an empty batch."""
    proposer, seen, empty = inside.runner(llm).speculator, [], []
    propose = proposer.propose

    def noting(batch, *args, **kwargs):
        drafts = propose(batch, *args, **kwargs)
        seen.extend(zip(args[4].tolist(), drafts.tolist(), strict=True))
        empty.append(tuple(propose(replace(batch, num_reqs=0), *args, **kwargs).shape))
        return drafts

    proposer.propose = noting
    inside.set_token_budget(llm, 48)
    try:
        llm.generate([CYCLE, CYCLE * 4], inside.SamplingParams(**GREEDY), use_tqdm=False)
    finally:
        del proposer.propose
        inside.set_token_budget(llm)
    return seen, set(empty)


def test_a_request_that_sampled_nothing_gets_no_drafts_and_an_empty_batch_works(engine):
    engine.run(inside.forget_prefixes)
    seen, empty_shapes = engine.run(proposals)
    prefilling = [drafts for sampled, drafts in seen if sampled == 0]
    assert prefilling and all(drafts == [NO_DRAFT] * K for drafts in prefilling)
    assert any(NO_DRAFT not in drafts for sampled, drafts in seen if sampled)
    assert empty_shapes == {(0, K)}
