"""An engine on two tensor-parallel ranks, with what each of them drafted."""

from collections import Counter, defaultdict

from tests.support import inside, references
from tests.support.engines import Engine


def watch(worker):
    """Notes this rank's drafts, and the collective calls made while drafting."""
    from vllm.distributed import get_tp_group

    worker.drafts, worker.collectives = defaultdict(dict), 0
    speculator, group, calls = worker.model_runner.speculator, get_tp_group(), Counter()
    for name in ("all_reduce", "all_gather", "gather", "broadcast"):

        def counted(*args, original=getattr(group, name), **kwargs):  # noqa: B008
            calls["any"] += 1
            return original(*args, **kwargs)

        setattr(group, name, counted)
    generate = speculator.generate_token_ids

    def counting(step):
        before, drafts = calls["any"], generate(step)
        worker.collectives += calls["any"] - before
        return drafts

    speculator.generate_token_ids = counting
    inside.record_drafts(worker.model_runner, worker.drafts)


def on_two_ranks(target, spec, prompts, sampled_tokens=0, **options):
    """The greedy run, rank 0's drafts for its first prompt, and its collective calls."""
    with Engine(target, spec, tensor_parallel_size=2, max_num_seqs=2, **options) as engine:
        engine.run(lambda llm: llm.collective_rpc(watch))
        run = engine.generate(prompts, max_tokens=16, ignore_eos=True)
        if sampled_tokens:
            free = engine.generate(prompts, temperature=1, max_tokens=200, ignore_eos=True)
            assert set(map(len, free.tokens)) == {200}
        first, second = engine.run(
            lambda llm: llm.collective_rpc(lambda w: (dict(w.drafts), w.collectives))
        )
    assert first == second and run.tokens == references.greedy(target, prompts, 16)
    return run, first[0]["0"], first[1]
