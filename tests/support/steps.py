"""Drives an engine step by step, from inside its process, and counts what an NPU would be given."""

import random
from collections import Counter
from contextlib import contextmanager
from itertools import count

from vllm import SamplingParams

from tests.support import inside

GREEDY = {"temperature": 0}
TOP_P = {"temperature": 1, "top_p": 0.9}
_names = count()


def add_request(llm, length, **params):
    name, prompt = str(next(_names)), [3 + place % 5 for place in range(length)]
    params = SamplingParams(**{"ignore_eos": True, "max_tokens": None} | params)
    llm.llm_engine.add_request(name, {"prompt_token_ids": prompt}, params)
    return name


def begin(llm, requests, sampling):
    """Until all decode. Their lengths differ, so that some step gives only a few a new block."""
    names = [add_request(llm, 11 + 37 * index % 117, **sampling) for index in range(requests)]
    scheduler = inside.scheduler(llm)
    while scheduler.waiting or any(each.is_prefill_chunk for each in scheduler.running):
        llm.llm_engine.step()
    for _ in range(2):
        llm.llm_engine.step()
    return names


def end(llm, names):
    llm.llm_engine.abort_request(names)
    inside.drain(llm)


def counts_of(llm, steps):
    """The audit's, for each of so many more steps."""
    audited = inside.runner(llm).step_counts
    audited.clear()
    while len(audited) < steps:
        llm.llm_engine.step()
    return list(audited)


def counts_of_steady_steps(llm, requests=2, steps=20):
    """Returns the audit's counts for steps in which all of so many greedy requests decode."""
    names = begin(llm, requests, GREEDY)
    try:
        return counts_of(llm, steps)
    finally:
        end(llm, names)


@contextmanager
def _tallied_steps(llm):
    runner, tally = inside.runner(llm), Counter()
    sample = runner.sample_tokens

    def noting(*args):
        batch = runner.execute_model_state.input_batch
        output = sample(*args)
        launches = runner.step_counts[-1].launches
        tally["with a prefill" if batch.has_prefill else "decode"] += 1
        tally["uneven"] += not batch.has_prefill and len(set(batch.num_scheduled_tokens)) > 1
        # The inputs, the target and verification, with no model run outside a graph.
        tally["on graphs"] += launches["graph"] >= 3 and not any("linear" in n for n in launches)
        return output

    runner.sample_tokens = noting
    try:
        yield tally
    finally:
        del runner.sample_tokens


def come_and_go(llm, at_once, total, tokens):
    """Kinds of step, under a load in which every eighth request opts out and another has a cap."""
    engine, chance, sent = llm.llm_engine, random.Random(0), 0
    with _tallied_steps(llm) as tally:
        while sent < total or engine.has_unfinished_requests():
            while sent < total and engine.get_num_unfinished_requests() < at_once:
                cap = {0: 0, 4: 2}.get(sent % 8)
                add_request(
                    llm,
                    chance.randint(8, 100),
                    max_tokens=chance.randint(tokens // 2, tokens),
                    extra_args=None if cap is None else {"num_speculative_tokens": cap},
                    **chance.choice([GREEDY, TOP_P]),
                )
                sent += 1
            engine.step()
        inside.drain(llm)
    return tally
