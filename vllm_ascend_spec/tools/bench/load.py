"""Runs a load on an engine and times it, in short turns. Runs in the engine's process."""

import time
from argparse import Namespace
from collections import defaultdict
from collections.abc import Callable
from copy import deepcopy
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from vllm import LLM, EngineArgs, SamplingParams
from vllm.sampling_params import RequestOutputKind

from vllm_ascend_spec.speculation.catalog import DRAFT_VOCABULARY, WITH_LOOKUP, method_of, record_of
from vllm_ascend_spec.speculation.config import LengthControl, length_control, spec_config
from vllm_ascend_spec.speculation.scheduler.lengths import batch_lengths
from vllm_ascend_spec.tools.bench import chats, likely_tokens
from vllm_ascend_spec.tools.bench.records import Load, Plan, RequestTiming, Timing

if TYPE_CHECKING:
    from vllm.v1.engine import EngineCoreRequest
    from vllm.v1.worker.gpu_worker import Worker

_TURN_SECONDS = 0.1
# Where the device works while the host schedules, a turn's end empties that pipeline. So a turn
# has at least this many steps there.
_STEPS_IN_A_PIPELINED_TURN = 16
_SHARE_OF_MEMORY = 0.9  # Two engines on one device take half of this each, by default.


def _parse(model: str, flags: list[str]) -> Namespace:
    """Parses the flags as `vllm serve` would."""
    from vllm.entrypoints.common.cli_args import make_arg_parser
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    class Parser(FlexibleArgumentParser):
        def error(self, message: str) -> None:
            raise ValueError(f"{message}. `bench --help` and `vllm serve --help` list the flags.")

    parsed = make_arg_parser(Parser()).parse_args([model, *flags])
    parsed.model = model
    parsed.disable_log_stats = False
    chats.check_parsers(parsed)
    return parsed


def _engine_args(parsed: Namespace, concurrency: int) -> EngineArgs:
    """Returns the engine's part of the flags, and refuses those that `bench` cannot take."""
    args = EngineArgs.from_cli_args(parsed)
    if args.data_parallel_size > 1:
        raise ValueError("bench measures one replica. Drop --data-parallel-size.")
    if args.speculative_config or args.spec_method or args.spec_model or args.spec_tokens:
        raise ValueError("Give bench each set-up as one whole --speculative-config JSON.")
    args.max_num_seqs = args.max_num_seqs or concurrency
    return args


def _forget_replies(worker: "Worker") -> None:
    if (speculator := worker.model_runner.speculator) is not None:
        speculator.reset_state()


def _wait_for_device(worker: "Worker") -> None:
    if worker.device.type != "cpu":
        torch.get_device_module(worker.device).synchronize()


@dataclass
class _Request:
    """An open request. Its times are in seconds, on the clock `Bench._now`."""

    admitted: float
    max_tokens: int
    timing: RequestTiming
    last_output: float | None = None


class Bench:
    """Holds one engine for `bench`.

    After `start`, each run of a load is one call of `begin`, calls of `turn` until it returns 1,
    and one call of `finish`.
    """

    def plan(
        self, model: str, flags: list[str], concurrency: int, spec: dict[str, Any], longest: int
    ) -> Plan:
        """Resolves a speculative config without loading any weights.

        If it gives no draft length, it gets `longest`, or the checkpoint's limit if that is lower.
        """
        from vllm_ascend_spec.speculation.settings import drafters, parsing
        from vllm_ascend_spec.tools.explain.features import vocabulary_problem

        args = _engine_args(_parse(model, flags), concurrency)
        spec = parsing.normalize(spec, "A set-up")
        if "num_speculative_tokens" not in spec:
            max_k = "model" in spec and drafters.max_k_of(drafters.read_config(spec, args))
            spec["num_speculative_tokens"] = min(longest, max_k or longest)
        args.speculative_config = dict(spec)
        config = args.create_engine_config()
        method = method_of(config.speculative_config)
        tunes = length_control(config) is LengthControl.TUNED
        record = record_of(method)
        extras = {WITH_LOOKUP, DRAFT_VOCABULARY}.intersection(record.keys if record else ())
        extras.difference_update(spec)
        if DRAFT_VOCABULARY in extras and vocabulary_problem(config):
            extras.remove(DRAFT_VOCABULARY)
        # Beside a lookup, a fixed length is the drafter's alone, which `begin` cannot set.
        shared = [] if spec_config(config).outdrafts_the_drafter else batch_lengths(config)
        return Plan(method, spec | {"method": method}, tunes, shared, extras)

    def start(
        self,
        model: str,
        flags: list[str],
        concurrency: int,
        spec: dict[str, Any] | None,
        shares_device: bool,
    ) -> str:
        """Starts the engine, and returns the device's name."""
        from vllm.platforms import current_platform

        self._flags = _parse(model, flags)
        args = _engine_args(self._flags, concurrency)
        args.speculative_config = spec
        args.use_tqdm_on_load = False
        if shares_device and (args.gpu_memory_utilization or current_platform.device_type != "cpu"):
            args.gpu_memory_utilization = (args.gpu_memory_utilization or _SHARE_OF_MEMORY) / 2
        self._llm = LLM.from_engine_args(args)
        self._engine = self._llm.llm_engine
        self._core = self._engine.engine_core.engine_core
        config = self._engine.vllm_config
        # An executor in this process runs a CPU step to its end as soon as it is scheduled.
        inline = (
            config.device_config.device_type == "cpu"
            and config.parallel_config.distributed_executor_backend == "uni"
        )
        self._pipelined = self._core.batch_queue is not None and not inline
        count = config.parallel_config.world_size
        return f"{count} x " * (count > 1) + current_platform.get_device_name()

    @cached_property
    def _front_end(self) -> chats.FrontEnd:
        return chats.FrontEnd(self._engine.vllm_config, self._llm.renderer, self._flags)

    def encode(self, messages: list[Any], fields: dict[str, Any]) -> list[int]:
        """Returns a chat request's token ids, or refuses the request where a server would."""
        rendered = self._front_end.render(fields | {"messages": messages}, {})
        try:
            self._engine_request("checked", {"prompt_token_ids": rendered.token_ids}, rendered)
        except chats.REFUSALS as error:
            raise chats.refusal(error) from None
        return rendered.token_ids

    def parses_tools(self) -> bool:
        return self._front_end.parses_tools

    def unsent(self, fields: list[str]) -> list[str]:
        return chats.unsent(fields)

    def make_draft_vocabulary(
        self, others: list[list[int]], timed: list[list[int]], max_tokens: int
    ) -> str:
        """Returns the text of a draft vocabulary, made from new replies to the prompts.

        `timed` are the prompts that the vocabulary will be timed on, and `others` are the rest.
        """
        from vllm_ascend_spec.speculation.settings import draft_vocabulary

        prompts = [{"prompt_token_ids": ids} for ids in (*others, *timed)]
        # Sampling gives more distinct tokens than greedy decoding, and avoids the timed reply.
        params = SamplingParams(temperature=0.8, top_p=0.95, seed=1, max_tokens=max_tokens)
        outputs = self._llm.generate(prompts, params, use_tqdm=False)
        replies = [list(each.outputs[0].token_ids) for each in outputs]
        tokenizer = self._llm.get_tokenizer()
        size = self._engine.model_config.get_vocab_size()
        special = [token for token in tokenizer.all_special_ids if token < size]
        tokens = likely_tokens.choose(replies[: len(others)], replies[len(others) :], special, size)
        return draft_vocabulary.as_text(tokens, tokenizer)

    def begin(self, load: Load, length: int | None) -> None:
        """Starts a run of the load. A `length` fixes k, and None leaves it to the engine."""
        config = self._engine.vllm_config
        scheduler = self._core.scheduler
        if length_control(config) is LengthControl.TUNED:
            scheduler.planner.fix_length(length)
        self._load = load
        # This is done ahead, since a pipelined device would go on working while the clock stops.
        self._rendered = [self._render(index) for index in range(len(load.prompts))]
        self._timing = Timing()
        self._now = 0.0  # This clock runs only while the engine works.
        self._open: dict[str, _Request] = {}
        self._clear_caches()
        # These requests fill the batch from the first timed step on. Their lengths are staggered,
        # so that they do not all end together. They take the prompts whose replies the run's end
        # will cut short, so that every prompt weighs about the same.
        others = load.concurrency - 1 if load.steady else 0
        first = load.requests * len(load.prompts) + load.requests - others
        for index in range(others):
            self._admit(first + index, share=Fraction(index + 1, load.concurrency))
        while any(request.last_output is None for request in self._open.values()):
            self._step()
        for request in self._open.values():
            request.timing = RequestTiming(request.timing.prompt, request.timing.reply)
        self._timing = Timing(requests=[request.timing for request in self._open.values()])
        self._admitted = 0
        self._counts_at_start = self._draft_tokens_by_position()

    def turn(self) -> float:
        """Runs the engine for one turn, and returns the share of the load that is done."""
        load, timing = self._load, self._timing
        if length_control(self._engine.vllm_config) is not None:
            self._core.scheduler.forget_step_times()
        end = timing.seconds + _TURN_SECONDS
        steps = _STEPS_IN_A_PIPELINED_TURN * self._pipelined
        while timing.seconds < end or steps > 0:
            while len(self._open) < load.concurrency and self._admitted < load.requests:
                timing.replies.append(self._admit(self._admitted).timing.reply)
                self._admitted += 1
            if len(self._open) < (load.concurrency if load.steady else 1):
                return 1.0
            self._step()
            steps -= 1
        if self._pipelined:  # Otherwise the device would go on working in another engine's turn.
            self._timed(lambda: self._llm.collective_rpc(_wait_for_device))
        unwritten = sum(
            1 - len(each.timing.reply) / each.max_tokens for each in self._open.values()
        )
        return min(max(self._admitted - unwritten, 0) / load.requests, 0.999)

    def finish(self) -> Timing:
        """Aborts the requests that are still open, and returns the run's measurements."""
        accepted, verified = (self._draft_tokens_by_position() - self._counts_at_start).tolist()
        self._engine.abort_request(list(self._open))
        return replace(self._timing, accepted=accepted, verified=verified)

    def _clear_caches(self) -> None:
        """Drops the replies and the cached prefixes of earlier runs.

        A speculator stores a reply in the step after its end, so one more request runs first.
        """
        self._llm.generate({"prompt_token_ids": [1]}, SamplingParams(max_tokens=1), use_tqdm=False)
        while self._core.batch_queue or self._core.scheduler.has_requests():
            self._engine.step()
        self._llm.collective_rpc(_forget_replies)
        self._llm.reset_prefix_cache()

    def _render(self, index: int) -> chats.Rendered:
        """Returns what the engine gets for one of the load's prompts."""
        load = self._load
        own = load.own_sampling.get(index, {})
        if fields := load.fields.get(index):
            rendered = self._front_end.render(fields, load.sampling)
            for name, value in own.items():
                setattr(rendered.params, name, value)
        else:
            defaults = self._engine.model_config.get_diff_sampling_param()
            rendered = chats.Rendered([], SamplingParams(**defaults | load.sampling | own))
        params = rendered.params
        params.output_kind = RequestOutputKind.DELTA
        prediction = load.predictions.get(index)
        if prediction and self._engine.vllm_config.speculative_config:
            params.extra_args = (params.extra_args or {}) | {"prediction": prediction}
        return rendered._replace(token_ids=load.prompts[index])

    def _engine_request(
        self, name: str, prompt: dict[str, Any], rendered: chats.Rendered
    ) -> "EngineCoreRequest":
        """Validates a request, and adds what a server's engine is told about its reasoning."""
        request = self._engine.input_processor.process_inputs(
            name, prompt, rendered.params, supported_tasks=self._engine.get_supported_tasks()
        )
        request.reasoning_ended = rendered.reasoning_ended
        request.reasoning_parser_kwargs = rendered.reasoning_parser_kwargs
        return request

    def _admit(self, number: int, share: Fraction | None = None) -> _Request:
        """Adds a request to the engine. With a `share`, it gets only that part of `max_tokens`."""
        lap, prompt_index = divmod(number, len(self._load.prompts))
        config = self._engine.vllm_config
        # A salt keeps a prompt's second use from finding its prefix or its reply. Requests under
        # one salt draft for each other, so they get the same one only with `share_replies`.
        salt = lap if config.speculative_config and spec_config(config).share_replies else number
        rendered = self._rendered[prompt_index]
        prompt: Any = {
            "prompt_token_ids": rendered.token_ids,
            "cache_salt": str(salt) if lap else None,
        }
        name, params = f"timed{number}", deepcopy(rendered.params)
        if share:
            params.max_tokens = int(params.max_tokens * share) + 1
            params.min_tokens = min(params.min_tokens, params.max_tokens)
        if params.structured_outputs:  # Only a grammar depends on where the reasoning ends.
            prompt = self._engine_request(name, prompt, rendered._replace(params=params))
        self._engine.add_request(name, prompt, params)
        self._open[name] = _Request(self._now, params.max_tokens, RequestTiming(prompt_index))
        self._timing.requests.append(self._open[name].timing)
        return self._open[name]

    def _timed(self, work: Callable[[], Any]) -> Any:
        """Returns the result of `work`, and adds its duration to the clock and to the timing."""
        running = set(self._core.scheduler.running)
        began = time.perf_counter()
        result = work()
        seconds = time.perf_counter() - began
        self._now += seconds
        self._timing.seconds += seconds
        for request in self._open.values():
            request.timing.seconds += seconds / len(self._open)
        self._timing.request_seconds += seconds * len(running.union(self._core.scheduler.running))
        return result

    def _step(self) -> None:
        timing = self._timing
        outputs = self._timed(self._engine.step)
        for output in outputs:
            request = self._open[output.request_id]
            tokens = output.outputs[0].token_ids
            if request.last_output is None:
                timing.first_token_seconds.append(self._now - request.admitted)
            else:
                timing.decode_seconds += self._now - request.last_output
                timing.decode_tokens += len(tokens)
                timing.decode_steps += 1
                request.timing.decode_tokens += len(tokens)
                request.timing.decode_steps += 1
            request.timing.reply += tokens
            request.timing.tokens += len(tokens)
            request.last_output = self._now
            timing.tokens += len(tokens)
            if output.finished:
                del self._open[output.request_id]

    def _draft_tokens_by_position(self) -> np.ndarray:
        """Returns the accepted and the verified draft tokens so far, as an array of [2, max k]."""
        ceiling = self._engine.vllm_config.num_speculative_tokens
        counts: dict[str, np.ndarray] = defaultdict(lambda: np.zeros(ceiling, dtype=int))
        for metric in self._llm.get_metrics():
            if "position" in metric.labels:
                counts[metric.name][int(metric.labels["position"])] += metric.value
            elif hasattr(metric, "values"):
                counts[metric.name] += metric.values
        names = (f"vllm:spec_decode_num_{n}_tokens_per_pos" for n in ("accepted", "verified"))
        return np.stack([counts[name] for name in names])
