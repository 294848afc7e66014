"""A prefill node and a decode node with real Mooncake over TCP, on the loopback interface."""

import json
import time
import uuid
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field
from importlib import import_module

import pytest
from prometheus_client.parser import text_string_to_metric_families
from vllm import SamplingParams

from tests.support import inside
from tests.support.engines import Engine
from tests.support.servers import free_port, serving

LOOPBACK = {"VLLM_HOST_IP": "127.0.0.1", "MC_TCP_BIND_ADDRESS": "127.0.0.1"}
ENGINE_ID = "prefill"


def needs_mooncake():
    try:
        import_module("mooncake.engine")
    except ImportError as error:
        pytest.skip(f"Mooncake does not load ({error}). Install Debian's libibverbs1.")


def config(role, **others):
    own = {"engine_id": ENGINE_ID} if role == "kv_producer" else {}
    return {"kv_connector": "MooncakeConnector", "kv_role": role} | own | others


@dataclass
class Route:
    """Writes the `kv_transfer_params` that a proxy would."""

    port: int = field(default_factory=free_port)

    @property
    def variables(self):
        return LOOPBACK | {"VLLM_MOONCAKE_BOOTSTRAP_PORT": str(self.port)}

    def params(self):
        """Returns those of one request, for the prefill node and for the decode node."""
        name = {"transfer_id": uuid.uuid4().hex}
        source = {"remote_engine_id": ENGINE_ID}
        source["remote_bootstrap_addr"] = f"http://127.0.0.1:{self.port}"
        return name | {"do_remote_decode": True}, name | source | {"do_remote_prefill": True}


def _prefill(llm, prompts, params):
    run = inside.generate(llm, prompts, params)
    idle(llm)  # The workers hear in the next step that the blocks are ready.
    return run


def idle(llm):
    """Makes the steps that a server's engine would make while it holds blocks for a peer."""
    for _ in range(3):
        llm.llm_engine.engine_core.get_output()


def held_blocks(llm):
    pool = inside.scheduler(llm).kv_cache_manager.block_pool
    return pool.num_gpu_blocks - 1 - pool.get_num_free_blocks()


@dataclass
class Engines:
    prefill: Engine
    decode: Engine
    route: Route

    def prepare(self, prompts, **shared):
        """Prefills the prompts, and returns each one's parameters for the decode node."""
        pairs = [self.route.params() for _ in prompts]
        first = {"temperature": 0, "max_tokens": 1, "ignore_eos": True}
        params = [first | {"extra_args": {"kv_transfer_params": own}} for own, _ in pairs]
        self.prefill.run(_prefill, prompts, params)
        extra = shared.pop("extra_args", {})
        return [shared | {"extra_args": extra | {"kv_transfer_params": own}} for _, own in pairs]

    def generate(self, prompts, **shared):
        run = self.decode.generate(prompts, self.prepare(prompts, **shared))
        self.prefill.run(idle)
        return run


@contextmanager
def engines(model, spec=None, prefill=None, decode=None, **options):
    """`prefill` and `decode` hold the options that only that node has."""
    needs_mooncake()
    route = Route()

    def start(role, own):
        own = {"spec": spec, "kv_transfer_config": config(role)} | options | (own or {})
        return Engine(model, late_env=route.variables, **own)

    with start("kv_producer", prefill) as first, start("kv_consumer", decode) as second:
        yield Engines(first, second, route)


def count_steps(runner):
    """Returns a tally of the runner's steps by kind, until `del runner.sample_tokens`."""
    tally, sample = Counter(), runner.sample_tokens

    def noting(*args):
        batch = runner.execute_model_state.input_batch
        output = sample(*args)
        launches = runner.step_counts[-1].launches
        tally["steps"] += 1
        tally["joined a batch"] += int(batch.has_prefill and not batch.is_prefilling_np.all())
        # The inputs, the target, verification and drafting, with no model run outside a graph
        tally["on graphs"] += launches["graph"] >= 4 and not any("linear" in n for n in launches)
        tally["waits"] += len(runner.step_counts[-1].waits)
        return output

    runner.sample_tokens = noting
    return tally


class CountsSteps:
    """A server's worker extension for `count_steps`."""

    def count_steps(self):
        self.tally = count_steps(self.model_runner)

    def counted_steps(self):
        return dict(self.tally)


def arrive_one_by_one(llm, prompts, params, steps_apart):
    """Adds a request every few steps. Returns the replies, and how many steps were of each kind."""
    engine, tally, replies, sent = llm.llm_engine, count_steps(inside.runner(llm)), {}, 0
    while sent < len(prompts) or engine.has_unfinished_requests():
        is_due = tally["steps"] >= sent * steps_apart or not engine.has_unfinished_requests()
        if sent < len(prompts) and is_due:
            prompt = {"prompt_token_ids": prompts[sent]}
            engine.add_request(f"a{sent}", prompt, SamplingParams(**params[sent]))
            sent += 1
        replies |= {each.request_id: each.outputs[0].token_ids for each in engine.step()}
    inside.drain(llm)
    del inside.runner(llm).sample_tokens
    return [list(replies[f"a{index}"]) for index in range(len(prompts))], tally


def total(server, name):
    families = text_string_to_metric_families(server.metrics())
    return sum(each.value for family in families for each in family.samples if each.name == name)


def eventually(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.1)


@dataclass
class Servers:
    prefill: object
    decode: object
    route: Route

    def complete(self, body):
        """Sends a request to both nodes at once, as vLLM's example proxy does."""
        first, second = self.route.params()
        with ThreadPoolExecutor() as pool:
            one_token = {"kv_transfer_params": first, "max_tokens": 1}
            prefilled = pool.submit(self.prefill.post, "/v1/completions", body | one_token)
            response = self.decode.post("/v1/completions", body | {"kv_transfer_params": second})
            assert prefilled.result().ok, prefilled.result().text
        return response


@contextmanager
def servers(model, *flags, prefill=(), decode=(), transfer=None, **env):
    """`prefill` and `decode` hold the flags that only that node has."""
    needs_mooncake()
    route = Route()

    def start(role, own):
        flag = f"--kv-transfer-config={json.dumps(config(role, **transfer or {}))}"
        return serving(model, flag, *flags, *own, **route.variables, **env)

    with start("kv_producer", prefill) as first, start("kv_consumer", decode) as second:
        yield Servers(first, second, route)
