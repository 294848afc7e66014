"""Times one engine on the benchmark's prompts. Runs in a process of its own."""

import sys
import time
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import numpy as np

from vllm_ascend_spec.catalog.control import Control, control_of
from vllm_ascend_spec.catalog.methods import method_of
from vllm_ascend_spec.cli.prompts import Conversation


@dataclass(frozen=True)
class Work:
    model: str
    prompts: list[Conversation]
    max_tokens: int
    temperature: float
    engine_options: dict[str, Any]


@dataclass(frozen=True)
class Measurement:
    length: int | None  # None: it tunes itself
    seconds: float
    replies: list[list[int]]
    accepted: list[int]  # by position
    verified: list[int]


@dataclass(frozen=True)
class Result:
    method: str
    length: int | None  # None: it tunes itself
    speedup: float
    tokens_a_second: float
    tokens_a_step: float
    acceptance_by_position: list[float]
    outputs_matched: int
    speculative_config: dict[str, Any]


def check_settings(work: Work, specs: list[Any], longest: int) -> list[tuple[str, int, bool]]:
    """Each one's method, its ceiling, and whether its length can change. Loads no weights."""
    from vllm import EngineArgs

    from vllm_ascend_spec.settings.drafters import most_drafts

    found = []
    for spec in specs:
        arguments = EngineArgs(work.model, **work.engine_options)
        ceiling = min(longest, most_drafts(spec, arguments) or longest)
        arguments.speculative_config = spec | {"num_speculative_tokens": ceiling}
        config = arguments.create_engine_config()
        tunes = control_of(config) is Control.TUNES
        found.append((method_of(config.speculative_config), ceiling, tunes))
    return found


def _by_position(llm: Any, ceiling: int) -> np.ndarray:
    counts: dict[str, np.ndarray] = defaultdict(lambda: np.zeros(ceiling, dtype=int))
    for metric in llm.get_metrics():
        if "position" in metric.labels:
            counts[metric.name][int(metric.labels["position"])] += metric.value
        elif hasattr(metric, "values"):
            counts[metric.name] += metric.values
    names = (f"vllm:spec_decode_num_{kind}_tokens_per_pos" for kind in ("accepted", "verified"))
    return np.stack([counts[name] for name in names])


def _forget_replies(worker: Any) -> None:
    if (speculator := worker.model_runner.speculator) is not None:
        speculator.reset_state()


def measure(work: Work, spec: Any, lengths: list[int | None], label: str) -> list[Measurement]:
    from vllm import LLM, SamplingParams

    print(f"{label}: starting the engine", file=sys.stderr)
    options = {"enable_prefix_caching": False, "disable_log_stats": False} | work.engine_options
    llm = LLM(work.model, speculative_config=spec, **options)
    engine, tokenizer = llm.llm_engine, llm.get_tokenizer()
    core, ceiling = engine.engine_core.engine_core, engine.vllm_config.num_speculative_tokens
    chats = tokenizer.chat_template is not None
    prompts = work.prompts if chats else [prompt[-1]["content"] for prompt in work.prompts]

    def generate(some: list[Any], length: int | None, max_tokens: int) -> list[list[int]]:
        cap = None if length in (None, ceiling) else {"num_speculative_tokens": length}
        params = SamplingParams(
            temperature=work.temperature, seed=0, max_tokens=max_tokens, extra_args=cap
        )
        outputs = (llm.chat if chats else llm.generate)(some, params, use_tqdm=False)
        return [list(output.outputs[0].token_ids) for output in outputs]

    generate(prompts[:1], None, 16)  # warm-up
    measurements, at_once = [], work.engine_options["max_num_seqs"]
    for length in lengths:
        if control_of(engine.vllm_config) is Control.TUNES:
            core.scheduler.planner.adaptive = length is None
        # Suffix decoding must not learn the answers from an earlier round. It takes a reply in
        # at the step after its end.
        generate(prompts[:1], None, 1)
        llm.collective_rpc(_forget_replies)
        before, start, replies = _by_position(llm, ceiling), time.perf_counter(), []
        for first in range(0, len(prompts), at_once):
            replies += generate(prompts[first : first + at_once], length, work.max_tokens)
            stage = f"{label}, length {length or 'auto'}" if spec else label
            print(f"{stage}: {len(replies)} of {len(prompts)} prompts", file=sys.stderr)
        seconds = time.perf_counter() - start
        accepted, verified = (_by_position(llm, ceiling) - before).tolist()
        measurements.append(Measurement(length, seconds, replies, accepted, verified))
    return measurements
