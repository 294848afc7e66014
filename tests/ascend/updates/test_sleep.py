"""Sleep gives the memory back. In rehearsal it returns full of NaN, so nothing in it may count."""

import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest

from tests.support import inside, published, references, tiny_heads, trainer
from tests.support.checkpoints import tiny
from tests.support.drafting import FEW_GRAPHS, GREEDY, PROMPTS
from tests.support.engines import Engine, EngineError
from tests.support.methods import ALL
from tests.support.servers import serving

slow = pytest.mark.slow
SHORT = GREEDY | {"max_tokens": 12}
SMALL = {"max_num_seqs": 2, "enable_sleep_mode": True} | FEW_GRAPHS
MTP = tiny_heads.spec("mtp")
PAGE = Path(__file__).parents[3] / "docs/reloading.md"
TARGET = "small-vocabulary"
LONG = [[(7 * place) % 509 for place in range(300)]]  # Its first two blocks are cached.


def sleep_and_wake(llm, level):
    llm.sleep(level)
    llm.wake_up()
    if level == 2:
        llm.collective_rpc("reload_weights")


def check_both_levels(engine):
    wanted = engine.generate(LONG, **SHORT)
    assert wanted.drafted
    for level in (1, 2):
        assert engine.generate(LONG, **SHORT).outputs[0].num_cached_tokens
        engine.run(sleep_and_wake, level)
        run = engine.generate(LONG, **SHORT)
        assert run.outputs[0].num_cached_tokens == 0
        assert (run.tokens, run.drafts) == (wanted.tokens, wanted.drafts)


@pytest.fixture
def engine(shared):
    spec = tiny_heads.spec("eagle3")
    engine = shared("sleeper", lambda: Engine(tiny(TARGET), spec, **SMALL))
    engine.run(inside.forget_prefixes)
    return engine


def test_replies_and_drafts_are_the_same_after_each_level(engine):
    check_both_levels(engine)


def test_the_kept_states_of_a_recurrent_model_are_dropped():
    with Engine(published.target("qwen3.5"), MTP, **SMALL) as engine:
        check_both_levels(engine)


@slow
@pytest.mark.parametrize("method", ALL)
def test_every_method(method):
    with Engine(tiny_heads.target(method), tiny_heads.spec(method), **SMALL) as engine:
        check_both_levels(engine)


@slow
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("glm-5", {"kv_cache_dtype": "int8"}),
        ("deepseek-v3", {"tensor_parallel_size": 2, "enable_expert_parallel": True}),
    ],
    ids=str,
)
def test_other_ways_to_run(name, options):
    with Engine(published.target(name), MTP, **SMALL, **options) as engine:
        check_both_levels(engine)


def pages_of_the_cache(llm):
    """Their permissions, and whether they are resident, as the kernel sees them."""
    caches = inside.runner(llm).kv_caches_by_layer.values()
    middles = {s.data_ptr() + s.nbytes() // 2 for s in (each.untyped_storage() for each in caches)}
    found = []
    for mapping in psutil.Process().memory_maps(grouped=False):
        start, end = (int(each, 16) for each in mapping.addr.split("-"))
        if any(start <= address < end for address in middles):
            found.append((mapping.perms[:2], mapping.rss > 0))
    return set(found)


def test_released_memory_takes_no_room_and_cannot_be_read(engine):
    engine.run(lambda llm: llm.sleep(1))
    asleep = engine.run(pages_of_the_cache)
    engine.run(lambda llm: llm.wake_up())
    assert (asleep, engine.run(pages_of_the_cache)) == ({("--", False)}, {("rw", True)})


def test_nothing_touches_memory_that_is_released(engine):
    """verl calls the workers directly, so the engine's own pause does not protect them."""

    def call(method, **kwargs):
        engine.run(lambda llm: llm.collective_rpc(method, kwargs=kwargs))

    call("sleep")
    call("sleep")  # A second one has nothing to back up.
    with pytest.raises(EngineError, match=r"asleep. Call wake_up with the tags \['weights'\]"):
        engine.run(trainer.reload, tiny(TARGET))
    call("wake_up", tags=["weights"])
    with pytest.raises(EngineError, match=r"asleep. Call wake_up with the tags \['kv_cache'\]"):
        engine.run(lambda llm: inside.runner(llm)._dummy_run(1))
    call("wake_up", tags=["kv_cache"])
    assert engine.generate(PROMPTS, **SHORT).tokens == references.greedy(tiny(TARGET), PROMPTS, 12)


def test_the_manuals_calls(tmp_path):
    (block,) = re.findall(r"```python\n(.*?)```", PAGE.read_text(), re.DOTALL)
    new = trainer.trained_further(tiny(TARGET), tmp_path / "new")
    with Engine(tiny(TARGET), tiny_heads.spec("ngram"), **SMALL) as engine:
        engine.run(lambda llm: exec(block, {"llm": llm, "checkpoint": new}))
        assert engine.generate(PROMPTS, **SHORT).tokens == references.greedy(new, PROMPTS, 12)


def test_a_server_sleeps_and_takes_new_weights_over_its_routes(tmp_path):
    old = tiny(TARGET)
    new = trainer.trained_further(old, tmp_path / "new")
    flags = ["--enable-sleep-mode", "--skip-tokenizer-init", "--spec-method=ngram"]
    flags += ["--spec-tokens=3", "--max-num-seqs=2"]
    body = {"prompt": PROMPTS[0], "return_token_ids": True} | SHORT

    with serving(old, *flags, VLLM_SERVER_DEV_MODE="1") as server, ThreadPoolExecutor() as pool:

        def reply():
            return [server.post("/v1/completions", body).json()["choices"][0]["token_ids"]]

        def post(*routes, body=None):
            for route in routes:
                server.post(route, body).raise_for_status()

        post("/sleep?level=1")
        waiting = pool.submit(reply)
        assert server.get("/is_sleeping").json()["is_sleeping"]
        post("/wake_up")
        assert waiting.result() == references.greedy(old, PROMPTS[:1], 12)
        post("/sleep?level=0", "/release_kv_cache_memory", "/wake_up")
        assert reply() == waiting.result()
        post("/sleep?level=2", "/wake_up?tags=weights")
        post("/collective_rpc", body={"method": "reload_weights", "kwargs": {"weights_path": new}})
        post("/wake_up?tags=kv_cache")
        assert reply() == references.greedy(new, PROMPTS[:1], 12) != waiting.result()
