"""Checks short generations by real engines, on tiny random models that need no download."""

import json
import tempfile
from collections.abc import Iterator, Mapping
from functools import cache, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
import transformers

from vllm_ascend_spec import detection
from vllm_ascend_spec.ascend import runtime
from vllm_ascend_spec.ascend.families import FAMILIES
from vllm_ascend_spec.speculation.catalog import Method
from vllm_ascend_spec.speculation.config import LengthControl, length_control
from vllm_ascend_spec.speculation.methods.mtp.layers import MTP_LAYERS
from vllm_ascend_spec.tools.check import Finding, NotTried, attempt, require
from vllm_ascend_spec.tools.check.isolation import run_isolated
from vllm_ascend_spec.tools.engine_process import Launch, launcher

if TYPE_CHECKING:
    from vllm.outputs import CompletionOutput

_SIZES = {"vocab_size": 512, "hidden_size": 256, "intermediate_size": 512, "head_dim": 128}
_SIZES |= {"num_hidden_layers": 2, "num_attention_heads": 2, "num_key_value_heads": 1}
_MAX_TOKENS = 24
_MAX_K = 3
_DRAFT_LENGTHS = (3, 1, 0, 2, 3, 0, 0)  # The tuner is made to use these, one per step.
_PROMPTS = [[(7 * i + request) % 512 for i in range(120 + request)] for request in range(3)]
# In 16 bits, the engine and a float32 reference may order logits this close differently.
_ROUNDING = 0.15
_SAMPLING_MODES: dict[str, dict[str, Any]] = {
    "greedy": {},
    "sampled": {"temperature": 1, "seed": 1},
    "top-p": {"temperature": 1, "seed": 2, "top_p": 0.9},
}
# The fork server imports these once, for all the engines that are forked from it.
_OUR_ENGINE = (
    "vllm.model_executor.models.llama",
    "vllm_ascend_spec.ascend.worker",
    "vllm_ascend_spec.speculation.scheduler.scheduler",
    *(f"vllm_ascend_spec.speculation.{m.record.proposer.rpartition('.')[0]}" for m in Method),
)
# Each engine has this long to start and generate. A first start compiles kernels for minutes.
_DEADLINE_SECONDS = 900
_SMALL_ENGINE: dict[str, Any] = {
    "skip_tokenizer_init": True,
    "block_size": 128,
    "compilation_config": {"decode_cudagraph_capture_request_sizes": [4]},
    "max_model_len": 256,
    "max_num_seqs": 4,
    "max_num_batched_tokens": 512,
    "num_gpu_blocks_override": 16,
    "disable_log_stats": False,
    "use_tqdm_on_load": False,
}
_RANDOM_WEIGHTS = {"draft_load_config": {"load_format": "dummy"}}
_REMEDY = "Do not serve. Report this with `check --json`."


class Outcome(NamedTuple):
    replies: list[list[tuple[int, float]]]  # Each token comes with its logprob.
    acceptance: float  # The share of the draft tokens that was accepted.
    # The number of draft tokens. If the replies had none, it is counted on replies that repeat one
    # token, so that a lookup finds a match.
    drafted: int
    unlike: list[str]  # The sampling modes whose tokens change when verification is in a graph.


def _generate(folder: str, spec: dict[str, Any], eager: bool, devices: int) -> Outcome:
    """Starts an engine on the model in `folder`, and generates. This runs in a child process."""
    from vllm import LLM, SamplingParams

    llm = LLM(
        folder,
        speculative_config=spec | {"num_speculative_tokens": _MAX_K},
        enforce_eager=eager,
        tensor_parallel_size=devices,
        **_SMALL_ENGINE,
    )
    scheduler = llm.llm_engine.engine_core.engine_core.scheduler
    tunes = length_control(llm.llm_engine.vllm_config) is LengthControl.TUNED
    require(tunes, "the length cannot tune itself here; `vllm serve` logs why")

    def run(temperature: float = 0, **sampling: Any) -> tuple[list["CompletionOutput"], int, int]:
        """Returns the replies, and the engine's totals of accepted and of drafted tokens."""
        scheduler.planner.tuner.dictate(_DRAFT_LENGTHS)
        params = SamplingParams(
            temperature=temperature, max_tokens=_MAX_TOKENS, ignore_eos=True, **sampling
        )
        outputs = llm.generate([{"prompt_token_ids": p} for p in _PROMPTS], params, use_tqdm=False)
        counts = {metric.name: getattr(metric, "value", 0) for metric in llm.get_metrics()}
        accepted, drafted = (
            counts[f"vllm:spec_decode_num_{n}_tokens"] for n in ("accepted", "draft")
        )
        return [output.outputs[0] for output in outputs], accepted, drafted

    outputs, accepted, drafted = run(logprobs=0)
    replies = [
        [(t, entry[t].logprob) for t, entry in zip(reply.token_ids, reply.logprobs, strict=True)]
        for reply in outputs
    ]
    acceptance = accepted / max(drafted, 1)
    drafted = drafted or run(logit_bias={5: 100})[2]

    def tokens(**sampling: Any) -> list[Any]:
        return [reply.token_ids for reply in run(**sampling)[0]]

    # Logprobs take verification out of its graph. One method is enough to show that.
    compares = runtime.is_active() and not eager and spec["method"] == Method.DRAFT_MODEL
    modes = _SAMPLING_MODES.items() if compares else ()
    unlike = [name for name, mode in modes if tokens(**mode) != tokens(**mode, logprobs=0)]
    return Outcome(replies, acceptance, drafted, unlike)


def _replies_across_sleep(folder: str) -> list[list[list[int]]]:
    """Returns the replies at first, after sleep at level 1, and after level 2 and a reload."""
    from vllm import LLM, SamplingParams

    llm = LLM(folder, enable_sleep_mode=True, **_SMALL_ENGINE)
    params = SamplingParams(temperature=0, max_tokens=_MAX_TOKENS, ignore_eos=True)
    found = []
    for level in (0, 1, 2):
        if level:
            llm.sleep(level)
            llm.wake_up()
        if level == 2:
            llm.collective_rpc("reload_weights")
        outputs = llm.generate([{"prompt_token_ids": p} for p in _PROMPTS], params, use_tqdm=False)
        found.append([list(output.outputs[0].token_ids) for output in outputs])
    return found


class _GenerationChecks:
    """The checks, which share the tiny checkpoints in `folder` and each engine's outcome."""

    def __init__(self, folder: Path, launch: Launch) -> None:
        self._folder = folder
        self._launch = launch
        self.outcome = cache(self._outcome)

    def _target(self, architecture: str) -> "transformers.PreTrainedModel":
        """Saves a tiny random checkpoint of the family, once, and returns it in float32."""
        model_class = getattr(transformers, FAMILIES[architecture].computed_as or architecture)
        folder = self._folder / architecture
        if not folder.exists():
            torch.manual_seed(0)
            sizes = _SIZES | dict(FAMILIES[architecture].tiny_config)
            model = model_class(model_class.config_class(initializer_range=0.05, **sizes))
            model.bfloat16().save_pretrained(folder)
            model.config.architectures = [architecture]
            if layer := MTP_LAYERS.get(architecture):
                setattr(model.config, layer.count_key, 1)
            model.config.save_pretrained(folder)
        return model_class.from_pretrained(folder, dtype=torch.float32).requires_grad_(False)

    def _outcome(
        self, architecture: str, method: Method, eager: bool, devices: int, variant: str | None
    ) -> Outcome:
        target = self._target(architecture)
        record = method.record
        spec = {"method": method.value, **record.suggested}
        if record.tiny_head_config:
            head = self._folder / (variant or method)
            head.mkdir()
            config = target.config.to_diff_dict() | dict(record.tiny_head_config)
            if variant:
                config |= record.variants[variant].tiny_head_config
            (head / "config.json").write_text(json.dumps(config))
            spec |= {"model": str(head), **_RANDOM_WEIGHTS}
        elif record.in_target:
            spec |= _RANDOM_WEIGHTS
        elif record.has_weights:
            spec["model"] = target.name_or_path
        arguments = (target.name_or_path, spec, eager, devices)
        return run_isolated(self._launch, _DEADLINE_SECONDS, _generate, *arguments)

    def lossless(
        self,
        architecture: str,
        method: Method,
        eager: bool,
        devices: int = 1,
        variant: str | None = None,
    ) -> str:
        """Checks that each greedy token is the one that transformers chooses, within rounding."""
        if need := FAMILIES[architecture].unmet_need:
            raise NotTried(need)
        outcome = self.outcome(architecture, method, eager, devices, variant)
        model = self._target(architecture)
        for prompt, reply in zip(_PROMPTS, outcome.replies, strict=True):
            tokens = torch.tensor([prompt + [token for token, _ in reply]])
            rows = model(tokens).logits[0, len(prompt) - 1 : -1]  # [reply tokens, vocabulary]
            gap = float((rows.amax(1) - rows.gather(1, tokens[:, len(prompt) :].T)[:, 0]).max())
            require(gap <= _ROUNDING, f"a token's logit is {gap:.2f} below the best")
        require(outcome.drafted, "nothing was drafted")
        unlike = " and ".join(outcome.unlike)
        require(not unlike, f"{unlike} tokens change when verification is in a graph")
        if method is not Method.DRAFT_MODEL:
            return f"transformers' tokens at changing lengths; {outcome.drafted} drafts verified"
        share = f"{outcome.acceptance:.0%}"
        require(outcome.acceptance >= 0.7, f"a model accepted {share} of its own drafts")
        return f"transformers' tokens at changing lengths; {share} of drafts accepted"

    def graphs_match(self, architecture: str, method: Method) -> str:
        """Checks that graphs and eager execution give the same logprobs, within rounding."""
        self.lossless(architecture, method, eager=False)
        gaps = []
        both = (self.outcome(architecture, method, each, 1, None).replies for each in (False, True))
        for graph, eager in zip(*both, strict=True):
            for (token, logprob), (other, other_logprob) in zip(graph, eager, strict=True):
                gaps.append(abs(logprob - other_logprob))
                if token != other:  # After a near tie, the replies rightly differ.
                    break
        require(max(gaps) <= _ROUNDING, f"logprobs differ by {max(gaps):.2f}")
        return f"logprobs differ by {max(gaps):.1g}"

    def sleep(self, architecture: str) -> str:
        folder = self._target(architecture).name_or_path
        first, *later = run_isolated(self._launch, _DEADLINE_SECONDS, _replies_across_sleep, folder)
        for level, replies in enumerate(later, 1):
            require(replies == first, f"replies changed after sleep at level {level}")
        return "the same tokens on the same graphs, after both levels"


def _method_for(architecture: str) -> Method:
    if architecture in MTP_LAYERS:
        return Method.MTP
    # As a draft model, vLLM would take it for the MTP layer of the family that it is saved as.
    return Method.NGRAM if FAMILIES[architecture].computed_as else Method.DRAFT_MODEL


def findings(environment: Mapping[str, str], on_two_devices: bool) -> Iterator[Finding]:
    transformers.logging.disable_progress_bar()
    first = next(iter(FAMILIES))
    itself = Method.DRAFT_MODEL  # The target is its own draft model.
    # vllm-ascend fails to capture a draft model's graphs, with or without us.
    in_graphs = Method.NGRAM if detection.platform_name() == detection.VLLM_ASCEND else itself
    modules = ["vllm.entrypoints.llm", *(_OUR_ENGINE if runtime.is_active() else ()), __name__]
    with tempfile.TemporaryDirectory() as folder:
        checks = _GenerationChecks(Path(folder), launcher(environment, preload=modules))
        lossless = partial(checks.lossless, first)
        yield attempt("lossless generation", _REMEDY, partial(lossless, itself, eager=True))
        remedy = "Serve with --enforce-eager."
        yield attempt("graph against eager", remedy, partial(checks.graphs_match, first, in_graphs))
        if on_two_devices:
            remedy = "Serve on one device, or try --enforce-eager."
            yield attempt(
                "generation on two devices", remedy, partial(lossless, in_graphs, False, devices=2)
            )
        if not runtime.is_active():  # For a guest, the models and the methods are the platform's.
            return
        remedy = "Serve without --enable-sleep-mode. Report this with `check --json`."
        yield attempt("sleep and reload", remedy, partial(checks.sleep, first))
        cases = {
            f"family {each.name}": partial(checks.lossless, name, _method_for(name))
            for name, each in FAMILIES.items()
        }
        for method in Method:
            target = next(iter(MTP_LAYERS)) if method.record.in_target else first
            cases[f"method {method}"] = partial(checks.lossless, target, method)
            for head, variant in method.record.variants.items():
                case = partial(checks.lossless, target, method, variant=head)
                cases[f"method {method} ({variant.title})"] = case
        for name, case in cases.items():
            remedy = f"Do not serve with the {name}. Report this with `check --json`."
            yield attempt(name, remedy, partial(case, eager=False))
