"""Guest mode on vLLM's own speculators and rejection sampler, under another package's platform."""

import json
import subprocess
from copy import copy
from enum import StrEnum

import pytest

from tests.support import (
    checkpoints,
    counting,
    inside,
    other_platform,
    planned,
    references,
    tiny_heads,
)
from tests.support.checkpoints import tiny
from tests.support.engines import EngineError
from tests.support.forking import user_environment
from tests.support.guests import TARGET, guest
from tests.support.prompts import TINY_PROMPTS
from tests.support.servers import BIN, serving
from vllm_ascend_spec.proposers import NO_DRAFT, Proposer, register_proposer

pytestmark = pytest.mark.xdist_group("guests")
slow = pytest.mark.slow


def tuned(method):
    return tiny_heads.spec(method) | {"adaptive_length": True}


def registered_quantizations(llm):
    from vllm.model_executor.layers import quantization

    return list(quantization._CUSTOMIZED_METHOD_TO_QUANT_CONFIG)


def whose(llm):
    runner = inside.runner(llm)
    parts = runner.speculator, runner.rejection_sampler, inside.scheduler(llm).planner
    return [type(part).__module__.partition(".")[0] for part in parts]


@pytest.mark.parametrize(
    ("name", "asynchronous"),
    [
        ("draft_model", True),
        *[pytest.param(name, True, marks=slow) for name in ("ngram", "suffix", "eagle", "eagle3")],
        *[pytest.param(name, False, marks=slow) for name in ("ngram", "eagle")],
        pytest.param("mlp_speculator", True, marks=slow),
    ],
)
def test_replies_are_plain_decodings_while_the_length_changes(name, asynchronous):
    greedy = {"temperature": 0, "max_tokens": 24, "ignore_eos": True}
    with guest(tuned(name), async_scheduling=asynchronous) as engine:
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
    assert by_tuner.tokens == dictated.tokens == references.greedy(tiny(TARGET), TINY_PROMPTS, 24)
    if name == "draft_model":  # it drafts for itself
        assert dictated.accepted == dictated.drafted > 20


@slow
def test_a_seeded_reply_is_the_one_that_the_platforms_own_schedule_gives():
    def replies(**env):
        with guest(tuned("eagle"), env=other_platform.ENVIRONMENT | env) as engine:
            params = [{"temperature": 1, "seed": 3}, {}]
            run = engine.generate(TINY_PROMPTS, params, max_tokens=16, ignore_eos=True)
            return run.tokens, engine.run(lambda llm: inside.scheduler(llm).planner.adaptive)

    (steered, tunes), (fixed, still_tunes) = replies(), replies(OTHER_PLATFORM_IS_UNKNOWN="1")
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
def test_sagemakers_variable_starts_a_guest_that_status_sees():
    spec = json.dumps({"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_min": 1})
    env = other_platform.ENVIRONMENT | {"OPTION_SPECULATIVE_CONFIG": spec}
    with serving(tiny(TARGET), "--enforce-eager", **env) as server:
        request = {"prompt": [7], "max_tokens": 16, "logit_bias": {"5": 100}}
        server.client.completions.create(model="m", **request)
        status = server.status()
        assert "guest of OtherPlatform; method ngram; up to 3 draft tokens a step" in server.log
    assert status["speculating"] and status["method"] == "ngram"
    assert status["accepted_tokens"] == status["drafted_tokens"] and status["tokens_a_step"] > 1


def command(*arguments, **env):
    env = user_environment(**other_platform.ENVIRONMENT, **env)
    result = subprocess.run(
        [BIN / "vllm-ascend-spec", *arguments, "--json"], env=env, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stdout + result.stderr
    return json.loads(result.stdout)


@slow
def test_check_knows_that_it_is_a_guest():
    report = command("check")
    found = {check["name"]: check["detail"] for check in report["checks"]}
    assert report["mode"] == "guest" and "guest of OtherPlatform" in found["platform"]
    assert "graph against eager" in found and not any(n.startswith("operator") for n in found)


@slow
@pytest.mark.parametrize(
    ("env", "lengths"),
    [({}, [1, 3, None]), ({"OTHER_PLATFORM_IS_UNKNOWN": "1"}, [1, 3])],
    ids=["tuned", "fixed"],
)
def test_bench_measures_a_guests_lengths(tmp_path, env, lengths):
    flags = ["--methods", "--drafter", tiny("llama"), "--lengths=1,3", "--max-tokens=9"]
    flags += ["--limit=1", "--plot", tmp_path / "a.png"]
    results = command("bench", tiny("llama"), *flags, **env)["results"]
    assert [(r["length"], r["outputs_matched"]) for r in results] == [(n, 1) for n in lengths]
    assert [r["tokens_a_step"] for r in results[:2]] == [2, 4]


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
