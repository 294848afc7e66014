"""Short generations by real engines, on random models that need no download."""

import json
import tempfile
from collections.abc import Callable, Iterator
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers

from vllm_ascend_spec.ascend import runtime
from vllm_ascend_spec.ascend.families import FAMILIES
from vllm_ascend_spec.speculation.catalog import Method
from vllm_ascend_spec.speculation.config import LengthControl, length_control
from vllm_ascend_spec.speculation.methods.mtp.layers import MTP_LAYERS
from vllm_ascend_spec.tools.check import Finding, NotTried, attempt, require
from vllm_ascend_spec.tools.check.isolation import forking_from

_SIZES = {"vocab_size": 512, "hidden_size": 256, "intermediate_size": 512, "head_dim": 128}
_SIZES |= {"num_hidden_layers": 2, "num_attention_heads": 2, "num_key_value_heads": 1}
_TOKENS, _DRAFTS = 24, 3
_LENGTHS = (3, 1, 0, 2, 3, 0, 0)  # of one step after another
_PROMPTS = [[(7 * i + request) % 512 for i in range(120 + request)] for request in range(3)]
# In 16 bits, the engine and a float32 reference may order logits this close differently.
_ROUNDING = 0.15
_WAYS_TO_SAMPLE: dict[str, dict[str, Any]] = {
    "greedy": {},
    "sampled": {"temperature": 1, "seed": 1},
    "top-p": {"temperature": 1, "seed": 2, "top_p": 0.9},
}
_OUR_ENGINE = (
    "vllm.model_executor.models.llama",
    "vllm_ascend_spec.ascend.worker",
    "vllm_ascend_spec.speculation.scheduler.scheduler",
    *(f"vllm_ascend_spec.proposers.{method.record.proposer}" for method in Method),
)
_RANDOM_WEIGHTS = {"draft_load_config": {"load_format": "dummy"}}
_REMEDY = "Do not serve. Report this with `check --json`."


class Outcome(NamedTuple):
    replies: list[list[tuple[int, float]]]  # each token, with its logprob
    acceptance: float
    drafted: int  # with a reply that repeats itself, so that a lookup finds something
    unlike: list[str]  # the ways to sample whose tokens change when verification is in a graph


def _generate(folder: str, spec: dict[str, Any], eager: bool, devices: int) -> Outcome:
    from vllm import LLM, SamplingParams

    llm = LLM(
        folder,
        speculative_config=spec | {"num_speculative_tokens": _DRAFTS},
        skip_tokenizer_init=True,
        enforce_eager=eager,
        tensor_parallel_size=devices,
        block_size=128,
        compilation_config={"decode_cudagraph_capture_request_sizes": [4]},
        max_model_len=256,
        max_num_seqs=4,
        max_num_batched_tokens=512,
        num_gpu_blocks_override=16,
        disable_log_stats=False,
    )
    scheduler = llm.llm_engine.engine_core.engine_core.scheduler
    tunes = length_control(llm.llm_engine.vllm_config) is LengthControl.TUNED
    require(tunes, "the length cannot tune itself here; `vllm serve` logs why")

    def run(temperature: float = 0, **own: Any) -> tuple[list[Any], int, int]:
        scheduler.planner.tuner.dictate(_LENGTHS)
        params = SamplingParams(temperature=temperature, max_tokens=_TOKENS, ignore_eos=True, **own)
        outputs = llm.generate([{"prompt_token_ids": p} for p in _PROMPTS], params, use_tqdm=False)
        counts = {metric.name: getattr(metric, "value", 0) for metric in llm.get_metrics()}
        hits, tries = (counts[f"vllm:spec_decode_num_{n}_tokens"] for n in ("accepted", "draft"))
        return [output.outputs[0] for output in outputs], hits, tries

    outputs, accepted, drafted = run(logprobs=0)
    replies = [
        [(t, entry[t].logprob) for t, entry in zip(reply.token_ids, reply.logprobs, strict=True)]
        for reply in outputs
    ]
    acceptance, drafted = accepted / max(drafted, 1), drafted or run(logit_bias={5: 100})[2]

    def tokens(**own: Any) -> list[Any]:
        return [reply.token_ids for reply in run(**own)[0]]

    # Logprobs take verification out of its graph. One method is enough to show that.
    compares = runtime.is_active() and not eager and spec["method"] == Method.DRAFT_MODEL
    ways = _WAYS_TO_SAMPLE.items() if compares else ()
    unlike = [name for name, way in ways if tokens(**way) != tokens(**way, logprobs=0)]
    return Outcome(replies, acceptance, drafted, unlike)


class _Trials:
    def __init__(self, folder: Path, run: Callable[..., Any]) -> None:
        self._folder, self._run = folder, run
        self.outcome = cache(self._outcome)

    def _target(self, architecture: str) -> Any:
        kind = getattr(transformers, FAMILIES[architecture].computed_as or architecture)
        folder = self._folder / architecture
        if not folder.exists():
            torch.manual_seed(0)
            sizes = _SIZES | dict(FAMILIES[architecture].tiny_config)
            model = kind(kind.config_class(initializer_range=0.05, **sizes))
            model.bfloat16().save_pretrained(folder)
            model.config.architectures = [architecture]
            if layer := MTP_LAYERS.get(architecture):
                setattr(model.config, layer.count_key, 1)
            model.config.save_pretrained(folder)
        return kind.from_pretrained(folder, dtype=torch.float32).requires_grad_(False)

    def _outcome(self, architecture: str, method: Method, eager: bool, devices: int) -> Outcome:
        target, record = self._target(architecture), method.record
        spec = {"method": method.value, **record.suggested}
        if record.tiny_head_config:
            (head := self._folder / method).mkdir()
            config = target.config.to_diff_dict() | dict(record.tiny_head_config)
            (head / "config.json").write_text(json.dumps(config))
            spec |= {"model": str(head), **_RANDOM_WEIGHTS}
        elif record.in_target:
            spec |= _RANDOM_WEIGHTS
        elif record.has_weights:
            spec["model"] = target.name_or_path
        return self._run(_generate, target.name_or_path, spec, eager, devices)

    def lossless(self, architecture: str, method: Method, eager: bool, devices: int = 1) -> str:
        if need := FAMILIES[architecture].unmet_need:
            raise NotTried(need)
        outcome, model = (
            self.outcome(architecture, method, eager, devices),
            self._target(architecture),
        )
        for prompt, reply in zip(_PROMPTS, outcome.replies, strict=True):
            tokens = torch.tensor([prompt + [token for token, _ in reply]])
            rows = model(tokens).logits[0, len(prompt) - 1 : -1]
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
        self.lossless(architecture, method, eager=False)
        gaps = []
        both = (self.outcome(architecture, method, eager, 1).replies for eager in (False, True))
        for graph, eager in zip(*both, strict=True):
            for (token, logprob), (other, other_logprob) in zip(graph, eager, strict=True):
                gaps.append(abs(logprob - other_logprob))
                if token != other:  # a near tie; the replies now differ for good reason
                    break
        require(max(gaps) <= _ROUNDING, f"logprobs differ by {max(gaps):.2f}")
        return f"logprobs differ by {max(gaps):.1g}"


def findings(on_two_devices: bool) -> Iterator[Finding]:
    transformers.logging.disable_progress_bar()
    first, itself = next(iter(FAMILIES)), Method.DRAFT_MODEL
    modules = ["vllm.entrypoints.llm", *(_OUR_ENGINE if runtime.is_active() else ())]
    with tempfile.TemporaryDirectory() as folder, forking_from(modules) as run:
        trials = _Trials(Path(folder), run)
        lossless = partial(trials.lossless, first, itself)
        yield attempt("lossless generation", _REMEDY, partial(lossless, eager=True))
        remedy = "Serve with --enforce-eager."
        yield attempt("graph against eager", remedy, partial(trials.graphs_match, first, itself))
        if on_two_devices:
            remedy = "Serve on one device, or try --enforce-eager."
            yield attempt("generation on two devices", remedy, partial(lossless, False, devices=2))
        if not runtime.is_active():  # the models and the methods are then the platform's
            return
        cases = {
            f"family {each.name}": (name, Method.MTP if name in MTP_LAYERS else itself)
            for name, each in FAMILIES.items()
        }
        for method in Method:
            target = next(iter(MTP_LAYERS)) if method.record.in_target else first
            cases[f"method {method}"] = (target, method)
        for name, case in cases.items():
            remedy = f"Do not serve with the {name}. Report this with `check --json`."
            yield attempt(name, remedy, partial(trials.lossless, *case, eager=False))
