"""Guest mode on vLLM's own worker, speculators and rejection sampler, as on CUDA."""

from copy import copy
from enum import StrEnum

import pytest

from tests.support import (
    checkpoints,
    counting,
    cuda_stand_in,
    inside,
    planned,
    references,
    tiny_heads,
)
from tests.support.checkpoints import tiny
from tests.support.drafting import count_reference_drafts
from tests.support.engines import EngineError
from tests.support.guests import TARGET, guest
from tests.support.methods import ALL, K
from tests.support.prompts import TINY_PROMPTS
from tests.support.vendor_engine import checkpoints as predictable
from vllm_ascend_spec.proposers import NO_DRAFT, Proposer, register_proposer

pytestmark = pytest.mark.xdist_group("guests")
slow = pytest.mark.slow


def tuned(method):
    return tiny_heads.spec(method) | {"adaptive_length": True}


def registered_quantizations(llm):
    from vllm.model_executor.layers import quantization

    return list(quantization._CUSTOMIZED_METHOD_TO_QUANT_CONFIG)


def whose(llm):
    """The packages of the speculator, the rest of the engine, and the planner."""
    worker = llm.llm_engine.engine_core.engine_core.model_executor.driver_worker.worker
    runner = worker.model_runner
    rest = worker, runner, runner.model, runner.cudagraph_manager, runner.rejection_sampler
    groups = [runner.speculator], [*rest, runner.sampler], [inside.scheduler(llm).planner]
    return ["+".join({type(part).__module__.partition(".")[0] for part in g}) for g in groups]


# No draft token of these methods' tiny heads is ever right, so a reference checks them instead.
UNTRAINED = ("eagle", "mlp_speculator", "mtp", "dspark")


def target_and_spec(name):
    if name not in ("ngram", "suffix", "eagle3", "dflash"):
        return tiny_heads.target(name), tuned(name)
    spec = predictable.spec("qwen3", name) | {"num_speculative_tokens": K}
    if name == "suffix":  # The corpus would keep the first reply, and draft all of the second.
        spec |= {"suffix_decoding_max_cached_requests": 0}
    return predictable.target("qwen3"), spec


@pytest.mark.parametrize(
    ("name", "asynchronous"),
    [
        *[pytest.param(name, True, marks=[slow] * (name != "draft_model")) for name in ALL],
        *[pytest.param(name, False, marks=slow) for name in ("ngram", "eagle3")],
    ],
)
def test_replies_are_plain_decodings_while_the_length_changes(name, asynchronous):
    greedy = {"temperature": 0, "max_tokens": 24, "ignore_eos": True}
    target, spec = target_and_spec(name)
    with guest(spec, target, async_scheduling=asynchronous) as engine:
        speculator = "vllm_ascend_spec" if name == "mlp_speculator" else "vllm"
        assert engine.run(whose) == [speculator, "vllm", "vllm_ascend_spec"]
        assert engine.run(registered_quantizations) == []
        by_tuner, shapes = engine.run(inside.generate_noting_graphs, TINY_PROMPTS, greedy)
        assert {1, 2} <= {rows for _, rows in shapes}
        engine.run(inside.dictate_steps, [4, 1, 0, 3, 2, 0, 0])
        dictated, shapes = engine.run(inside.generate_noting_graphs, TINY_PROMPTS, greedy)
        assert {rows for _, rows in shapes} == {1, 2, 3, 4, 5}
        engine.run(inside.dictate_requests, [2] * 7 + [0, 4])
        foreseen, replayed = engine.run(planned.foreseen_and_replayed, TINY_PROMPTS, greedy)
        assert foreseen == replayed and replayed.count(None) > 1 and any(replayed)
        if name in UNTRAINED:
            engine.run(inside.dictate_steps, [K])
            whole = engine.generate(TINY_PROMPTS[:1], max_tokens=10, ignore_eos=True)
            assert count_reference_drafts(spec, target, whole) >= 4 * K
    assert by_tuner.tokens == dictated.tokens == references.greedy(target, TINY_PROMPTS, 24)
    assert dictated.accepted or name in UNTRAINED
    if name == "draft_model":  # it drafts for itself
        assert dictated.accepted == dictated.drafted > 20


def draft_no_token(llm):
    speculator = inside.runner(llm).speculator
    propose = speculator.propose
    speculator.propose = lambda *args, **kwargs: propose(*args, **kwargs) * 0 + NO_DRAFT


@slow
@pytest.mark.parametrize("eager", [False, True], ids=["graphs", "eager"])
def test_the_stand_in_refuses_to_embed_a_missing_draft_token_as_cuda_would(eager):
    with guest(tiny_heads.spec("ngram"), enforce_eager=eager) as engine:
        engine.run(draft_no_token)
        with pytest.raises(EngineError, match="index out of range"):
            engine.generate([[5, 6]], max_tokens=4, ignore_eos=True)


@slow
def test_a_seeded_reply_is_the_one_that_the_platforms_own_schedule_gives():
    def replies(**options):
        with guest(tuned("eagle"), **options) as engine:
            params = [{"temperature": 1, "seed": 3}, {}]
            run = engine.generate(TINY_PROMPTS, params, max_tokens=16, ignore_eos=True)
            return run.tokens, engine.run(lambda llm: inside.scheduler(llm).planner.adaptive)

    steered, tunes = replies()
    fixed, still_tunes = replies(worker_cls=cuda_stand_in.UNKNOWN_WORKER)
    assert steered == fixed and tunes and not still_tunes


A_BLOCK_AND_ONE = list(range(3, 3 + 129))  # once it is cached, it arrives as on a decode node


def graphs_as_a_request_joins(llm, length):
    """The requests and rows of the graph of the step that it joins, and both replies."""
    inside.dictate_steps(llm, [length])
    engine, manager, shapes, replies = llm.llm_engine, inside.runner(llm).cudagraph_manager, [], {}
    params = inside.SamplingParams(temperature=0, max_tokens=16, ignore_eos=True)

    def replay(graph, original=manager.run_fullgraph):
        shapes.append((graph.num_reqs, graph.uniform_token_count))
        return original(graph)

    engine.add_request("0", {"prompt_token_ids": TINY_PROMPTS[0]}, params)
    for _ in range(3):
        engine.step()
    engine.add_request("1", {"prompt_token_ids": A_BLOCK_AND_ONE}, params)
    manager.run_fullgraph = replay
    engine.step()
    del manager.run_fullgraph
    while engine.has_unfinished_requests():
        replies |= {each.request_id: each.outputs[0].token_ids for each in engine.step()}
    inside.drain(llm)
    return shapes, [list(replies[name]) for name in "01"]


@slow
@pytest.mark.parametrize("asynchronous", [True, False])
def test_a_request_that_joins_with_one_token_left_keeps_the_step_on_a_graph(asynchronous):
    expected = references.greedy(tiny(TARGET), [TINY_PROMPTS[0], A_BLOCK_AND_ONE], 16)
    with guest(tuned("ngram"), async_scheduling=asynchronous) as engine:
        engine.generate([A_BLOCK_AND_ONE], max_tokens=1)
        for length in (4, 2, 0):
            assert engine.run(graphs_as_a_request_joins, length) == ([(2, length + 1)], expected)


def test_the_tuner_learns_acceptance_afresh_after_an_update_of_the_weights():
    def offers(llm):
        return inside.scheduler(llm).planner.tuner.method_acceptance.offers

    with guest(tuned("eagle")) as engine:
        engine.run(inside.dictate_steps, [2])
        engine.generate(TINY_PROMPTS[:1], max_tokens=16, ignore_eos=True)
        engine.run(lambda llm: llm.collective_rpc("check_health"))
        assert engine.run(offers)
        engine.run(lambda llm: llm.apply_model(lambda model: len(model.load_weights([]))))
        assert not engine.run(offers)


class Extension:
    def init_worker_extension(self):
        self.greeting = "hello"

    def greet(self):
        return self.greeting


@pytest.mark.parametrize("name", ["ngram", pytest.param("suffix", marks=slow)])
def test_filler_is_not_counted_and_a_request_caps_its_drafts(name):
    spec, prompt, count = tiny_heads.spec(name), [9, 8, 7], 12
    extension = f"{__name__}.Extension"  # the user's own, which ours must not displace
    with guest(spec, worker_extension_cls=extension) as engine:
        engine.run(inside.use_corpus, False)
        assert engine.run(lambda llm: llm.collective_rpc("greet")) == ["hello"]

        def counted(prompt, **params):
            params = [{"temperature": 0, "max_tokens": count, "ignore_eos": True} | params]
            return engine.run(
                inside.count_reports, lambda llm: inside.generate(llm, [prompt], params)
            )

        run, report = counted(prompt)
        looping = {"prompt": [5, 6] * 9, "logit_bias": {5: 100}}
        capped, _ = counted(**looping, extra_args={"num_speculative_tokens": 1})
        opted_out, refusals = counted(**looping, extra_args={"num_speculative_tokens": 0})
    text = prompt + run.tokens[0]
    found = [
        references.drafts(spec, text, end, as_vllm=True)
        for end in range(len(prompt) + 1, len(text))
    ]
    assert run.accepted == 0 and len(run.drafts[0]) >= count - 1  # each step verified filler
    assert run.drafted == sum(map(len, found))
    assert report["no_match"] == found.count([]) > count // 2
    assert capped.accepted > 0 == sum(capped.verified_by_position[1:])
    assert opted_out.drafted == 0 and refusals["opted_out"] == count - 1


class Name(StrEnum):
    ONCE = "Repeat-Once"


class RepeatOnce(Proposer):
    name = Name.ONCE

    def load_model(self, target_model):
        self.missing = NO_DRAFT

    def dummy_run(self, step):
        self.generate_token_ids(step)

    def generate_token_ids(self, step):
        drafts = step.last_sampled[step.input_batch.idx_mapping].repeat(1, 3)
        drafts[:, 1:] = self.missing
        return drafts


@slow
def test_another_packages_proposer_loads_and_its_missing_drafts_are_not_counted():
    spec = {"method": "Repeat-Once", "num_speculative_tokens": 3, "adaptive_length": False}
    with guest(spec, before_start=lambda: register_proposer(RepeatOnce)) as engine:
        run = engine.generate([[7]], logit_bias={5: 100}, max_tokens=13)
    assert run.tokens == [[5] * 13] and run.accepted == run.drafted == 6


@slow
def test_a_drafter_that_vllm_would_refuse_is_served_by_our_proposer():
    padded = checkpoints.with_padded_vocabulary(tiny(TARGET), TARGET)
    spec = tiny_heads.spec("draft_model") | {"model": padded, "max_model_len": 30}
    with guest(spec) as engine:
        assert engine.run(whose)[:2] == ["vllm_ascend_spec", "vllm"]
        run = engine.generate(TINY_PROMPTS[:1], max_tokens=20, ignore_eos=True)
    assert run.tokens == references.greedy(tiny(TARGET), TINY_PROMPTS[:1], 20)
    assert 5 < run.accepted <= 10  # drafts end at the drafter's context, and the reply does not


@slow
def test_a_request_past_a_limit_ends_no_engine():
    with guest(tiny_heads.spec("ngram"), enforce_eager=True) as engine:
        with pytest.raises(EngineError, match="limit is 1,024"):
            engine.generate([[5]], allowed_token_ids=[3] * 1025)
        assert engine.generate([[5]], max_tokens=2, ignore_eos=True).tokens


@slow
def test_vllms_own_eagle3_reads_the_layers_that_a_head_lists_under_eagle_config(tmp_path):
    config = counting.CONFIG | {"architectures": ["LlamaForCausalLMEagle3"]}
    config["eagle_config"] = {"eagle_aux_hidden_state_layer_ids": [0, 1, 2, 4]}
    checkpoints.write(tmp_path, config, counting.eagle3([1, 2, 3, 5]))
    spec = {"model": str(tmp_path), "num_speculative_tokens": 3, "adaptive_length": False}
    with guest(spec, counting.target(), enforce_eager=True) as engine:
        assert engine.generate([[9, 5]], max_tokens=9, ignore_eos=True).accepted == 6


@slow
def test_our_counts_appear_as_no_lora_adapter_where_our_logger_does_not_run():
    def published(llm):
        from prometheus_client import generate_latest
        from vllm.config.lora import LoRAConfig
        from vllm.v1.metrics.loggers import PrometheusStatLogger

        # This platform has no LoRA layers, so only vLLM's logger is told that LoRA is on.
        config = copy(llm.llm_engine.vllm_config)
        config.lora_config = LoRAConfig()
        llm.llm_engine.logger_manager.stat_loggers = [PrometheusStatLogger(config)]
        inside.generate(llm, [[5, 6] * 9], [{"max_tokens": 9}])
        return generate_latest().decode()

    with guest(tuned("ngram"), enforce_eager=True) as engine:
        metrics = engine.run(published)
    assert 'waiting_lora_adapters=""' in metrics and "ascend_spec" not in metrics
