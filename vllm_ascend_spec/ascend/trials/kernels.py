"""Compares each Triton kernel that a configuration will launch with its torch body on the CPU.

Huawei's compiler fails kernel by kernel, and has been known to compile one wrongly. So a kernel is
trusted only once it has given the right result on every rank's device.
"""

from collections.abc import Callable, Iterator
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from vllm.config import VllmConfig
from vllm.triton_utils import HAS_TRITON

from vllm_ascend_spec.ascend.attention.recurrent import delta_rule, gating, sample_inputs
from vllm_ascend_spec.ascend.attention.recurrent.sizes import StateSizes
from vllm_ascend_spec.ascend.ops import choice, verify
from vllm_ascend_spec.ascend.ops.choice import Kernels
from vllm_ascend_spec.ascend.ops.fallbacks import corpus, lookup
from vllm_ascend_spec.ascend.ops.fallbacks.fallback import Fallback, installed
from vllm_ascend_spec.ascend.ops.fallbacks.sample_state import SLOTS, SampleState, ints
from vllm_ascend_spec.ascend.ops.fallbacks.table import FALLBACKS
from vllm_ascend_spec.ascend.ops.kernel import Body, Kernel
from vllm_ascend_spec.ascend.ops.verify import Rule, torch_body
from vllm_ascend_spec.ascend.ops.verify.sample_inputs import mixed_batch
from vllm_ascend_spec.ascend.trials import cause_of
from vllm_ascend_spec.ascend.trials.comparison import OnDevice, assert_same
from vllm_ascend_spec.ascend.trials.model_sizes import ModelSizes
from vllm_ascend_spec.logs import logger
from vllm_ascend_spec.speculation.catalog import Method
from vllm_ascend_spec.speculation.config import spec_config
from vllm_ascend_spec.speculation.ranks import from_all_ranks

# It takes the device, and raises AssertionError for a wrong result.
Trial = Callable[[torch.device], None]

_CPU = torch.device("cpu")
_SEEDS = range(4)  # of `SampleState`. Together they have every kind of request.
_LONGEST_HISTORY = 5000  # tokens; enough for several of a search's tiles
_ROUNDING = {torch.bfloat16: 3e-2, torch.float16: 4e-3, torch.float32: 1e-4}


def _compare(kernel: Kernel, run: Callable[[Body, torch.device], Any], tolerance: float) -> Trial:
    """Returns the trial in which `run` takes each of the kernel's two bodies, and its device."""

    def trial(device: torch.device) -> None:
        assert kernel.in_triton is not None
        assert_same(run(kernel.in_triton, device), run(kernel.formula, _CPU), tolerance)

    return trial


def _try_cutoffs(sizes: ModelSizes, device: torch.device) -> None:
    from vllm_ascend_spec.ascend.ops.verify.ascend_body import bisected_cutoffs  # needs Triton

    for dtype in {sizes.dtype, torch.float32}:  # Edited rows are float32.
        kept = []
        for body, where in ((bisected_cutoffs, device), (torch_body.sorted_cutoffs, _CPU)):
            rows, sampling = mixed_batch(Rule.MATCH, where, sizes.vocab, dtype, None)
            kept.append((rows.logits.cpu() >= body(rows, sampling).cpu().view(-1, 1)).sum(dim=1))
        assert_same(kept[0], kept[1])


def _verification(sizes: ModelSizes, rule: Rule, draft_dtype: torch.dtype | None) -> Trial:
    def run(body: Body, where: torch.device) -> Any:
        outputs = []
        for dtype in dict.fromkeys((sizes.dtype, torch.float32)):
            for each in sorted({Rule.MATCH, rule}):
                rows, sampling = mixed_batch(each, where, sizes.vocab, dtype, draft_dtype)
                # The fourth output, `rows_read`, is a statistic and not part of the result.
                outputs.append(body(rows, sampling)[:3])
        return outputs

    return _compare(verify.VERIFICATION, run, 0)


def _recurrent_trials(sizes: StateSizes, dtype: torch.dtype) -> Iterator[tuple[str, Trial]]:
    def by_row(body: Body, where: torch.device) -> Any:
        rows, recent, states, batch = sample_inputs.delta_rule_inputs(where, sizes, sizes.max_k + 3)
        return body(rows, recent, states, batch), states[1:]

    def in_chunks(body: Body, where: torch.device) -> Any:
        rows, _, states, batch = sample_inputs.delta_rule_inputs(where, sizes)
        output = rows.new_zeros(len(rows), sizes.heads, sizes.value_size)
        body(rows, states.nan_to_num_(), batch, output)
        return output, states

    def convolution(body: Body, where: torch.device) -> Any:
        *_, memory, _ = arguments = sample_inputs.convolution_inputs(where, sizes, dtype)
        return body(*arguments)[:-1], memory.inputs[1:]  # The last row and slot 0 are padding.

    def output_gate(body: Body, where: torch.device) -> Any:
        return body(*sample_inputs.output_gate_inputs(where, sizes, dtype))

    # A product in 16 bits would miss the tolerance of float32.
    runs = [(delta_rule.BY_ROW, by_row, torch.float32), (gating.OUTPUT_GATE, output_gate, dtype)]
    runs.append((delta_rule.IN_CHUNKS, in_chunks, torch.float32))
    if sizes.taps == gating.FUSED_TAPS:
        runs.append((gating.CONVOLUTION, convolution, torch.float32))
    for kernel, run, result_dtype in runs:
        yield kernel.title, _compare(kernel, run, _ROUNDING[result_dtype])


def _lookup_trial(
    kind: type, sizes: ModelSizes, options: dict[str, int], tries_storing: bool = False
) -> Trial:
    def run(seed: int, kernels: Kernels, where: torch.device) -> Any:
        state = SampleState(seed)
        length = min(sizes.max_kv_len, _LONGEST_HISTORY)
        state.tokens, state.total_len = ints(4, SLOTS, length), ints(length + 1, SLOTS, low=1)
        # A short reply is quick to store. One history is short, so that the corpus matches better.
        state.total_len[state.slots[0]].clamp_(max=40)
        state.prompt_len = (state.total_len - 30).clamp(min=0)
        speculator = lookup.speculator_for(kind, state.to(where), sizes.rows - 1, **options)
        with installed([corpus.ingest], kernels if tries_storing else Kernels.TORCH):
            speculator.on_requests_finished(set(map(str, range(SLOTS))))
        if tries_storing:
            return speculator.corpus, speculator.table, speculator.corpus_head
        state.total_len.sub_(3).clamp_(min=1)
        return lookup.propose_with(speculator, state, kernels)

    def trial(device: torch.device) -> None:
        for seed in _SEEDS:
            assert_same(run(seed, Kernels.TRITON, device), run(seed, Kernels.TORCH, _CPU))

    return trial


def ngram_trials(sizes: ModelSizes) -> dict[str, Trial]:
    options = {"prompt_lookup_min": 2, "prompt_lookup_max": 5}
    return {lookup.ngram_scan.title: _lookup_trial(lookup.NgramGPUSpeculator, sizes, options)}


def suffix_trials(sizes: ModelSizes, keeps_replies: bool) -> dict[str, Trial]:
    options = {"suffix_decoding_max_tree_depth": 8, "suffix_decoding_max_cached_requests": 9}
    options["suffix_decoding_corpus_tokens"] = 300 * keeps_replies
    trial = partial(_lookup_trial, lookup.SuffixSpeculator, sizes, options)
    storing = {corpus.ingest.title: trial(tries_storing=True)} if keeps_replies else {}
    return {lookup.suffix_scan.title: trial()} | storing


def _try_vllms_kernel(fallback: Fallback, device: torch.device) -> None:
    run, theirs = fallback.run_on_sample, OnDevice(getattr(*fallback.place), device)
    assert run is not None
    for seed in _SEEDS:
        assert_same(run(SampleState(seed), theirs), run(SampleState(seed), fallback))


def runner_trials(has_drafter: bool) -> dict[str, Trial]:
    """Returns the trials of the kernels that we keep from vLLM's model runner."""
    return {
        each.title: partial(_try_vllms_kernel, each)
        for each in FALLBACKS.values()
        if each.fused_on_ascend and (has_drafter or not each.name.startswith("spec_decode."))
    }


def model_trials(
    sizes: ModelSizes, rule: Rule = Rule.MATCH, draft_dtype: torch.dtype | None = None
) -> dict[str, Trial]:
    """Returns the trials of our kernels that do not depend on the method, by title."""
    # Verification comes after the cutoffs, as it launches their kernel unless that has failed.
    trials: dict[str, Trial] = {
        verify.CUTOFFS: partial(_try_cutoffs, sizes),
        verify.VERIFICATION.title: _verification(sizes, rule, draft_dtype),
    }
    return trials | dict(_recurrent_trials(sizes.recurrent, sizes.dtype) if sizes.recurrent else ())


def trials_for(config: VllmConfig) -> dict[str, Trial]:
    spec, sizes = config.speculative_config, ModelSizes.of(config)
    draws_drafts = spec is not None and spec.draft_sample_method == "probabilistic"
    trials = model_trials(
        sizes, Rule.of(spec), config.model_config.head_dtype if draws_drafts else None
    )
    if choice.wanted() is Kernels.REFERENCE:  # Any kernel shows whether Triton works at all.
        return {verify.CUTOFFS: trials[verify.CUTOFFS]}
    has_drafter = False
    if spec is not None:
        ours = spec_config(config)
        has_drafter = ours.record is None or ours.record.has_weights
        if ours.method == Method.NGRAM:
            trials |= ngram_trials(sizes)
        if ours.method == Method.SUFFIX or ours.with_lookup:
            trials |= suffix_trials(sizes, lookup.keeps_replies(spec))
    return trials | runner_trials(has_drafter)


def _triton_ascend_is_installed() -> bool:
    spec = find_spec("triton")
    return bool(spec and spec.origin and (Path(spec.origin).parent / "backends/ascend").is_dir())


def _missing_toolchain(device: torch.device) -> str | None:
    """Returns why no Triton kernel can be tried, as a clause for a message."""
    if device.type != "cpu" and not _triton_ascend_is_installed():
        return "Triton-Ascend is not installed"
    if not HAS_TRITON:
        return "vLLM finds no working Triton (is CANN's set_env.sh sourced, for its compiler?)"
    return None


def _problem_in(trial: Trial, device: torch.device) -> str | None:
    """Returns what is wrong with the trial's kernel, as a clause for a message."""
    try:
        trial(device)
    except AssertionError as error:
        return f"gave wrong numbers ({cause_of(error)})"
    except Exception as error:  # the compiler, launcher build and driver raise different types
        return f"did not compile or run ({cause_of(error)})"
    return None


def _first_problem(own: str | None) -> str | None:
    problems = from_all_ranks(own)
    for rank, problem in enumerate(problems):
        if problem:
            return problem if all(problems) else f"{problem} on rank {rank}"
    return None


def try_kernels(trials: dict[str, Trial], device: torch.device) -> dict[str, str]:
    """Gives up each kernel that fails on any rank, and returns their problems by title.

    If none works, it gives up Triton as a whole instead, and returns nothing.
    """
    if not (reason := _first_problem(_missing_toolchain(device))):
        problems = {}
        for title, trial in trials.items():
            if problem := _first_problem(_problem_in(trial, device)):
                choice.give_up_kernel(title)
                problems[title] = problem
        if len(problems) < len(trials):
            return problems
        reason = f"every Triton kernel failed its trial. The first {next(iter(problems.values()))}"
    choice.give_up_triton(reason)
    return {}


def choose_kernels(config: VllmConfig, device: torch.device) -> None:
    for title, problem in try_kernels(trials_for(config), device).items():
        logger.warning_once(
            'The Triton kernel "%s" %s. Plain torch operators take its place, which is slower. '
            "Please report this with `vllm-ascend-spec check --json`.",
            title,
            problem,
        )
    if choice.current() is not choice.wanted():
        logger.warning_once("vllm-ascend-spec runs %s.", choice.describe())
