"""Stand-ins for the kernels that draft from a request's own history: n-gram and suffix."""

import math
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from vllm.v1.worker.gpu.spec_decode.ngram.speculator import NgramGPUSpeculator
from vllm.v1.worker.gpu.spec_decode.suffix.speculator import SuffixSpeculator

from vllm_ascend_spec import upstream
from vllm_ascend_spec.ascend.ops.choice import Kernels
from vllm_ascend_spec.ascend.ops.fallbacks import corpus
from vllm_ascend_spec.ascend.ops.fallbacks.fallback import fallback_for, in_place, joint_sample
from vllm_ascend_spec.ascend.ops.fallbacks.sample_state import LENGTH, SLOTS, K, SampleState, ints
from vllm_ascend_spec.ascend.runtime.emulator.device import native
from vllm_ascend_spec.speculation.tensors import count_to, read

_NGRAM = "spec_decode.ngram.speculator."
_SUFFIX = "spec_decode.suffix.speculator."


def histories(token_ids: Tensor, slots: Tensor, width: int) -> Tensor:
    """`token_ids[slots, :width]`, for which Ascend would first copy every slot's row."""
    length = token_ids.shape[1]
    run = math.gcd(length, width := min(width, length))
    runs = slots[:, None] * (length // run) + count_to(width // run, slots)
    return token_ids.view(-1, run)[runs].flatten(1)


def match_sizes(tokens: Tensor, tail: Tensor, wanted: Tensor) -> Tensor:
    """For each wanted place, how many tokens before it match a row's tail, newest first."""
    width, depth = tokens.shape[1], tail.shape[1]
    shifted = torch.nn.functional.pad(tokens, (depth, 0), value=-1)
    alive, sizes = wanted, torch.zeros_like(tokens)
    for back in range(depth):
        start = depth - 1 - back
        alive = alive & (shifted[:, start : start + width] == tail[:, back, None])
        sizes += alive
    return sizes


def _longest_match(
    token_ids: Tensor, slots: Tensor, total_len: Tensor, depth: int, most: int, in_cpp: bool
) -> tuple[Tensor, Tensor]:
    """The longest earlier occurrence of each row's ending: its length (0 if none), and the place
    just after it. The latest of equals wins. No history has more than `most` tokens."""
    if in_cpp:
        return native().longest_match.default(token_ids, slots.long(), total_len, depth)
    tokens, lengths = histories(token_ids, slots, most), total_len[slots]
    width = tokens.shape[1]
    places = count_to(width, tokens).int()
    tail_places = lengths[:, None] - 1 - count_to(depth, tokens)
    tail = tokens.gather(1, tail_places.clamp(0, width - 1))
    sizes = match_sizes(tokens, tail, places < lengths[:, None])
    best = (sizes * width + places).amax(dim=1).long()
    return best // width, best % width


def _search(*arguments: Any, is_ngram: bool) -> Any:
    from vllm_ascend_spec.ascend.ops.lookup.history import Search  # needs Triton

    return Search(*arguments, is_ngram=is_ngram)


def best_scores(scratch: Tensor, blocks: int, from_upstream: bool) -> Tensor:
    """[requests], after drafting. Upstream keeps a score for each block; we put the best first."""
    return scratch[:, :blocks].amax(dim=1) if from_upstream else scratch[:, 0]


def ngram_match(scores: Tensor, max_model_len: int) -> Tensor:
    """Where the drafts start in the history, from the best scores. 0 means no match."""
    packed = (scores - 1).clamp(min=0)
    return packed // (max_model_len + 1) + packed % (max_model_len + 1)


def _continuation(
    token_ids: Tensor, slots: Tensor, starts: Tensor, total_len: Tensor, count: int
) -> Tensor:
    places = starts[:, None] + count_to(count, slots)
    found = (starts[:, None] > 0) & (places < total_len[slots, None])
    return read(token_ids, slots[:, None], places).long().where(found, -1)


@fallback_for(_NGRAM + "_ngram_scan_kernel", has_triton_body=True, has_cpu_body=True)
def ngram_scan(
    grid: tuple[int, int],
    token_ids: Tensor,
    token_ids_stride: int,
    slots: Tensor,
    total_len: Tensor,
    num_sampled: Tensor,
    scratch: Tensor,
    scratch_stride: int,
    max_model_len: int,
    min_n: int,
    max_n: int,
    max_n_padded: int,
    block: int,
    in_triton: bool = False,
    in_cpp: bool = False,
    **launch_options: Any,
) -> None:
    if in_triton:
        given = (token_ids, slots, total_len, num_sampled, scratch, grid[1], max_model_len + 1)
        return _search(*given, is_ngram=True).scan(min_n, max_n)
    size, end = _longest_match(token_ids, slots, total_len, max_n, grid[1] * block, in_cpp)
    packed = size * (max_model_len + 1) + end - size + 1
    scratch[: len(slots), 0] = packed * ((size >= min_n) & (num_sampled > 0))


@fallback_for(_NGRAM + "_ngram_finalize_kernel", has_triton_body=True)
def ngram_finalize(
    grid: tuple[int],
    token_ids: Tensor,
    token_ids_stride: int,
    slots: Tensor,
    total_len: Tensor,
    num_sampled: Tensor,
    last_sampled: Tensor,
    scratch: Tensor,
    scratch_stride: int,
    drafts: Tensor,
    max_model_len: int,
    blocks: int,
    *constants: int,
    in_triton: bool = False,
    **launch_options: Any,
) -> None:
    if in_triton:
        given = (token_ids, slots, total_len, num_sampled, scratch, blocks, max_model_len + 1)
        return _search(*given, is_ngram=True).draft(last_sampled, drafts)
    starts = ngram_match(scratch[: len(slots), 0], max_model_len)
    found = _continuation(token_ids, slots, starts, total_len, drafts.shape[1])
    torch.where(found >= 0, found, last_sampled[slots, None], out=drafts[: len(slots)])


@fallback_for(_SUFFIX + "_suffix_local_scan_kernel", has_triton_body=True, has_cpu_body=True)
def suffix_scan(
    grid: tuple[int, int],
    token_ids: Tensor,
    token_ids_stride: int,
    slots: Tensor,
    total_len: Tensor,
    num_sampled: Tensor,
    scratch: Tensor,
    scratch_stride: int,
    radix: int,
    MAX_DEPTH: int,
    BLOCK: int,
    in_triton: bool = False,
    in_cpp: bool = False,
    **launch_options: Any,
) -> None:
    if in_triton:
        given = (token_ids, slots, total_len, num_sampled, scratch, grid[1], radix)
        return _search(*given, is_ngram=False).scan(1, MAX_DEPTH)
    size, end = _longest_match(token_ids, slots, total_len, MAX_DEPTH, grid[1] * BLOCK, in_cpp)
    scratch[: len(slots), 0] = (size * radix + end) * ((size > 0) & (num_sampled > 0))


@fallback_for(_SUFFIX + "_suffix_finalize_kernel", has_triton_body=True, has_cpu_body=True)
def suffix_finalize(
    grid: tuple[int],
    token_ids: Tensor,
    token_ids_stride: int,
    slots: Tensor,
    total_len: Tensor,
    num_sampled: Tensor,
    last_sampled: Tensor,
    scratch: Tensor,
    scratch_stride: int,
    blocks: int,
    radix: int,
    corpus_tokens: Tensor,
    corpus_len: int,
    table: Tensor,
    drafts: Tensor,
    num_valid: Tensor,
    statistics: Tensor,
    sizes: Tensor,  # of each match. Upstream uses it only in adaptive verification, which we refuse
    *adaptive_verification_state: Tensor,
    HAS_CORPUS: bool,
    HASH_MUL: int,
    MAX_DEPTH: int,
    in_triton: bool = False,
    in_cpp: bool = False,
    **constants: Any,
) -> None:
    if in_triton:
        given = (token_ids, slots, total_len, num_sampled, scratch, blocks, radix)
        shared = (corpus_tokens, table, MAX_DEPTH, HASH_MUL) if HAS_CORPUS else ()
        search = _search(*given, is_ngram=False)
        return search.draft(last_sampled, drafts, (num_valid, sizes), *shared)
    requests, count = len(slots), drafts.shape[1]
    packed = scratch[:requests, 0]
    found = _continuation(token_ids, slots, packed % radix, total_len, count)
    matched = packed // radix
    if HAS_CORPUS:
        places = total_len[slots, None] - 1 - count_to(max(MAX_DEPTH, corpus.LONG_KEY), slots)
        tail = read(token_ids, slots[:, None], places).where(places >= 0, -2)
        draft = native().draft_from_corpus.default if in_cpp else corpus.draft
        size, voted = draft(corpus_tokens, table, tail, MAX_DEPTH, count, HASH_MUL)
        found = torch.where((size > matched)[:, None], voted, found)
        matched = torch.maximum(matched, size)
    sizes[:requests] = matched
    valid = (found >= 0) & (num_sampled > 0)[:, None]
    torch.where(valid, found, last_sampled[slots, None], out=drafts[:requests])
    num_valid[:requests] = valid.sum(dim=1)


FAMILY = (ngram_scan, ngram_finalize, suffix_scan, suffix_finalize, corpus.ingest)


def speculator_for(kind: type, w: SampleState, k: int = K, **options: int) -> Any:
    """Upstream's, over a world's histories."""
    spec = SimpleNamespace(num_speculative_tokens=k, enable_adaptive_verification=False, **options)
    config = SimpleNamespace(
        speculative_config=spec,
        scheduler_config=SimpleNamespace(max_num_seqs=SLOTS),
        model_config=SimpleNamespace(max_model_len=w.tokens.shape[1]),
    )
    states = SimpleNamespace(
        all_token_ids=SimpleNamespace(gpu=w.tokens),
        total_len=SimpleNamespace(gpu=w.total_len),
        prompt_len=SimpleNamespace(np=w.prompt_len.cpu().numpy()),
        req_id_to_index={str(slot): slot for slot in range(SLOTS)},
    )
    upstream.allow_lookup_speculators_without_triton()
    return kind(config, w.tokens.device, states)


def proposal(speculator: Any, w: SampleState, kernels: Kernels) -> tuple[Tensor, Tensor]:
    """The drafts, and the best scores."""
    outcome = (w.num_sampled, w.num_rejected, w.last_sampled)
    with in_place(FAMILY, kernels):
        drafts = speculator.propose(w.batch(), None, None, None, None, *outcome, None, None, None)
    from_upstream = kernels is Kernels.REFERENCE
    return drafts, best_scores(speculator.scratch, speculator.n_blocks, from_upstream)


@joint_sample("ngram")
def _(seed: int, where: torch.device, kernels: Kernels) -> Any:
    w, shortest = SampleState(seed).to(where), int(ints(4, low=1))
    sizes = {"prompt_lookup_min": shortest, "prompt_lookup_max": shortest + int(ints(4))}
    return proposal(speculator_for(NgramGPUSpeculator, w, **sizes), w, kernels)


@joint_sample("suffix")
def _(seed: int, where: torch.device, kernels: Kernels) -> Any:
    w = SampleState(seed).to(where)
    speculator = speculator_for(
        SuffixSpeculator,
        w,
        suffix_decoding_max_tree_depth=(3, 8)[int(ints(2))],
        suffix_decoding_corpus_tokens=(0, 20, 300, 300)[int(ints(4))],
        suffix_decoding_max_cached_requests=9,
    )
    with in_place(FAMILY, kernels):
        for _ in range(3):
            speculator.on_requests_finished(set(map(str, range(SLOTS))))
            w.tokens.copy_(ints(3, SLOTS, LENGTH))
    state = (speculator.corpus, speculator.table, speculator.corpus_head)
    return proposal(speculator, w, kernels), speculator.num_valid, state
