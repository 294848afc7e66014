"""Runs `explain` in a process that has imported vLLM, and asks engines the same questions."""

import io
import json
import os
import shutil
import sys
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from functools import partial
from pathlib import Path
from typing import NamedTuple
from unittest.mock import patch

from tests.support import forking, inside
from vllm_ascend_spec.tools.engine_process import EngineProcess
from vllm_ascend_spec.tools.main import main

PROMPT, NUM_TOKENS = [48, 49, 50, 51, 52], 24


class Answer(NamedTuple):
    status: int
    out: str
    err: str

    @property
    def json(self):
        assert self.out, self.err
        return json.loads(self.out)

    def is_on(self, feature):
        return self.json["features"][feature]["on"]

    def graphs(self, column="batch_sizes"):
        """Returns each graph's requests and draft length."""
        return {
            (size, each["draft_length"]) for each in self.json["graphs"] for size in each[column]
        }


class SocketUsed(BaseException):
    """Raised before the socket is used. vLLM would swallow an Exception."""


def refuse_sockets():
    def refuse(event, args):
        if event in ("socket.connect", "socket.bind", "socket.getaddrinfo"):
            raise SocketUsed(event)

    sys.addaudithook(refuse)


def _command(_, arguments, variables):
    out, err = io.StringIO(), io.StringIO()
    with patch.dict(os.environ, variables), redirect_stdout(out), redirect_stderr(err):
        status = main(["explain", *arguments])
    return status, out.getvalue(), err.getvalue()


def as_flags(options):
    """Returns the command line for the keywords of `vllm.LLM`."""
    flags = []
    for key, value in options.items():
        name = key.replace("_", "-")
        if isinstance(value, bool):
            flags.append(f"--{name}" if value else f"--no-{name}")
        elif value is not None:
            flags += [f"--{name}", value if isinstance(value, str) else json.dumps(value)]
    return flags


@contextmanager
def explainer(**variables):
    """Gives `explain(MODEL, *flags, **keywords)`, in a process that may use no socket."""

    def load(_):
        from vllm_ascend_spec.tools.explain import installation

        installation.load()  # A library that vLLM imports binds a socket to look for IPv6.
        import vllm_ascend_spec.tools.explain.explanation  # noqa: F401

        refuse_sockets()

    with EngineProcess(partial(forking.fork, **variables)) as process:
        process.run(load)

        def explain(*arguments, env=None, as_json=True, **options):
            words = [*map(str, arguments), *as_flags(options), *["--json"] * as_json]
            return Answer(*process.run(_command, words, env or {}))

        yield explain


def config_only(checkpoint, folder, **changes):
    """Returns a folder with nothing but the checkpoint's config.json."""
    folder.mkdir(exist_ok=True)
    path = Path(shutil.copy(Path(checkpoint, "config.json"), folder))
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
    return str(folder)


def captured_graphs(llm):
    """Returns the requests and the draft length of each decode graph that the target has."""
    keys = inside.runner(llm).cudagraph_manager.graphs
    of_the_target = (key for key in keys if str(getattr(key, "stage", "TARGET")).endswith("TARGET"))
    return {(key.num_reqs, key.uniform_token_count - 1) for key in of_the_target}


def _tunes(llm):
    planner = getattr(inside.scheduler(llm), "planner", None)
    if is_tuned := planner is not None and planner.adaptive:
        inside.dictate_steps(llm, [1])  # The clock might choose no drafts at all.
    return is_tuned


def _looks_up(llm):
    worker = llm.llm_engine.engine_core.engine_core.model_executor.driver_worker.worker
    mixer = getattr(worker, "draft_mixer", None) or getattr(worker.model_runner, "mixer", None)
    return mixer is not None and mixer.lookup is not None


def _reports_steps(llm):
    """Tells whether the scheduler has counts for a server's metrics. `vllm.LLM` publishes none."""
    if not hasattr(inside.scheduler(llm), "planner"):
        return False
    params = [{"max_tokens": 4, "ignore_eos": True}]
    return (
        inside.count_reports(llm, lambda llm: inside.generate(llm, [PROMPT], params))[1]["steps"]
        > 0
    )


def observed_features(engine):
    """Returns which features the running engine shows, by `explain`'s names."""

    def generate(**extra_args):
        return engine.generate(
            [PROMPT], max_tokens=NUM_TOKENS, ignore_eos=True, extra_args=extra_args
        )

    found = {"tuned_length": engine.run(_tunes), "lookup": engine.run(_looks_up)}
    plain = generate()
    assert plain.drafted
    counts = generate(prediction=plain.tokens[0]).outputs[0].outputs[0].spec_decode_metrics
    longest = engine.run(lambda llm: llm.llm_engine.vllm_config.num_speculative_tokens)
    return found | {
        "per_request_cap": not generate(num_speculative_tokens=0).drafted,
        "predicted_outputs": getattr(counts, "accepted_prediction_tokens", 0) > 0,
        "metrics": engine.run(_reports_steps),
        "max_draft_length": longest,
    }


def assert_describes(answer, engine):
    """Asserts that the engine has the graphs and the features that `explain` has listed."""
    assert answer.status == 0, answer
    graphs = engine.run(captured_graphs)
    assert graphs == answer.graphs(), graphs ^ answer.graphs()
    observed = observed_features(engine)
    assert observed.pop("max_draft_length") == answer.json["max_draft_length"]
    assert observed == {name: answer.is_on(name) for name in observed}, observed
