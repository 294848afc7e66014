"""Torch fallbacks for the kernels of n-gram and suffix decoding, with Triton and C++ bodies.

Each method has two kernels. *Scan* finds the longest earlier occurrence of a request's last tokens
in its own history, and packs that match into a score in `scratch`. *Finalize* drafts the tokens
that followed the match. The torch bodies define the results, which the other bodies must equal.
"""

import math
from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from vllm.config import SpeculativeConfig
from vllm.v1.worker.gpu.spec_decode.ngram.speculator import NgramGPUSpeculator
from vllm.v1.worker.gpu.spec_decode.suffix.speculator import SuffixSpeculator

from vllm_ascend_spec import upstream
from vllm_ascend_spec.ascend.ops.choice import Kernels
from vllm_ascend_spec.ascend.ops.fallbacks import corpus
from vllm_ascend_spec.ascend.ops.fallbacks.fallback import fallback_for, installed, joint_sample
from vllm_ascend_spec.ascend.ops.fallbacks.sample_state import LENGTH, SLOTS, K, SampleState, ints
from vllm_ascend_spec.ascend.runtime.emulator.device import native
from vllm_ascend_spec.speculation.lookup.matching import best_scores, match_sizes, ngram_match
from vllm_ascend_spec.speculation.tensors import count_to, read

if TYPE_CHECKING:
    from vllm_ascend_spec.ascend.ops.lookup.history import Search

_NGRAM = "spec_decode.ngram.speculator."
_SUFFIX = "spec_decode.suffix.speculator."

# A search of the history or the corpus. It is the part of a torch body that a C++ body replaces.
_Search = Callable[..., tuple[Tensor, Tensor]]


def histories(token_ids: Tensor, slots: Tensor, width: int) -> Tensor:
    """Returns `token_ids[slots, :width]`, which Ascend would compute by copying every slot's row.

    It indexes the whole tensor instead, in runs of tokens that divide both widths.
    """
    length = token_ids.shape[1]
    width = min(width, length)
    run = math.gcd(length, width)
    runs = slots[:, None] * (length // run) + count_to(width // run, slots)
    return token_ids.view(-1, run)[runs].flatten(1)


def _longest_match(
    token_ids: Tensor, slots: Tensor, total_len: Tensor, depth: int, max_len: int
) -> tuple[Tensor, Tensor]:
    """Finds the longest earlier occurrence of each request's last tokens, up to `depth` of them.

    Returns its length (0 if there is none) and the place just after it. The latest of equally long
    matches wins. No history may have more than `max_len` tokens.
    """
    tokens = histories(token_ids, slots, max_len)
    lengths = total_len[slots]
    width = tokens.shape[1]
    places = count_to(width, tokens).int()
    tail_places = lengths[:, None] - 1 - count_to(depth, tokens)
    tail = tokens.gather(1, tail_places.clamp(0, width - 1))
    sizes = match_sizes(tokens, tail, places < lengths[:, None])
    best = (sizes * width + places).amax(dim=1).long()
    return best // width, best % width


def _longest_match_in_cpp(
    token_ids: Tensor, slots: Tensor, total_len: Tensor, depth: int, max_len: int
) -> tuple[Tensor, Tensor]:
    return native().longest_match.default(token_ids, slots.long(), total_len, depth)


def _draft_from_corpus_in_cpp(*arguments: Any) -> tuple[Tensor, Tensor]:
    return native().draft_from_corpus.default(*arguments)


def _triton_search(call: SimpleNamespace, blocks: int, radix: int, is_ngram: bool) -> "Search":
    from vllm_ascend_spec.ascend.ops.lookup.history import Search  # needs Triton

    tensors = call.token_ids, call.slots, call.total_len, call.num_sampled, call.scratch
    return Search(*tensors, blocks, radix, is_ngram=is_ngram)


def _continuation(
    token_ids: Tensor, slots: Tensor, starts: Tensor, total_len: Tensor, count: int
) -> Tensor:
    """Returns `count` tokens of each history from `starts` on, with -1 past its end.

    A start of 0 means that there is no match, and gives only -1.
    """
    places = starts[:, None] + count_to(count, slots)
    found = (starts[:, None] > 0) & (places < total_len[slots, None])
    return read(token_ids, slots[:, None], places).long().where(found, -1)


@fallback_for(_NGRAM + "_ngram_scan_kernel", title="n-gram lookup")
def ngram_scan(
    grid: tuple[int, int],  # the requests, and the blocks of history to search
    token_ids: Tensor,  # [slots, max_model_len]
    token_ids_stride: int,
    slots: Tensor,  # [requests]
    total_len: Tensor,  # [slots]
    num_sampled: Tensor,  # [requests]; 0 for a request that needs no draft tokens
    scratch: Tensor,  # [max_num_reqs, blocks]
    scratch_stride: int,
    max_model_len: int,
    min_n: int,
    max_n: int,
    max_n_padded: int,
    block: int,
    longest_match: _Search = _longest_match,
    **launch_options: Any,
) -> None:
    """Scores each request's match as `length * (max_model_len + 1) + start + 1`, or 0 for none."""
    size, end = longest_match(token_ids, slots, total_len, max_n, grid[1] * block)
    packed = size * (max_model_len + 1) + end - size + 1
    scratch[: len(slots), 0] = packed * ((size >= min_n) & (num_sampled > 0))


ngram_scan.on_cpu = partial(ngram_scan.formula, longest_match=_longest_match_in_cpp)


@ngram_scan.triton_body
def _(call: SimpleNamespace) -> None:
    search = _triton_search(call, call.grid[1], call.max_model_len + 1, is_ngram=True)
    search.scan(call.min_n, call.max_n)


@fallback_for(_NGRAM + "_ngram_finalize_kernel", title="n-gram lookup")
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
    **launch_options: Any,
) -> None:
    """Drafts the tokens after each match, and pads them with the last sampled token."""
    starts = ngram_match(scratch[: len(slots), 0], max_model_len)
    found = _continuation(token_ids, slots, starts, total_len, drafts.shape[1])
    torch.where(found >= 0, found, last_sampled[slots, None], out=drafts[: len(slots)])


@ngram_finalize.triton_body
def _(call: SimpleNamespace) -> None:
    search = _triton_search(call, call.blocks, call.max_model_len + 1, is_ngram=True)
    search.draft(call.last_sampled, call.drafts)


@fallback_for(_SUFFIX + "_suffix_local_scan_kernel", title="suffix lookup")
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
    longest_match: _Search = _longest_match,
    **launch_options: Any,
) -> None:
    """Scores each request's match as `length * radix + end`, or 0 for none."""
    size, end = longest_match(token_ids, slots, total_len, MAX_DEPTH, grid[1] * BLOCK)
    scratch[: len(slots), 0] = (size * radix + end) * ((size > 0) & (num_sampled > 0))


suffix_scan.on_cpu = partial(suffix_scan.formula, longest_match=_longest_match_in_cpp)


@suffix_scan.triton_body
def _(call: SimpleNamespace) -> None:
    _triton_search(call, call.grid[1], call.radix, is_ngram=False).scan(1, call.MAX_DEPTH)


@fallback_for(_SUFFIX + "_suffix_finalize_kernel", title="suffix lookup")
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
    # This receives each match's length. It is vLLM's `last_bucket`, which vLLM uses only for
    # adaptive verification, and we refuse that.
    sizes: Tensor,
    *adaptive_verification_state: Tensor,
    HAS_CORPUS: bool,
    HASH_MUL: int,
    MAX_DEPTH: int,
    draft_from_corpus: _Search = corpus.draft,
    **constants: Any,
) -> None:
    """Drafts from the request's own match, or from the corpus if the match there is longer."""
    requests = len(slots)
    count = drafts.shape[1]
    packed = scratch[:requests, 0]
    found = _continuation(token_ids, slots, packed % radix, total_len, count)
    matched = packed // radix
    if HAS_CORPUS:
        places = total_len[slots, None] - 1 - count_to(max(MAX_DEPTH, corpus.LONG_KEY), slots)
        # -2 matches neither a token nor the corpus's separator.
        tail = read(token_ids, slots[:, None], places).where(places >= 0, -2)
        size, voted = draft_from_corpus(corpus_tokens, table, tail, MAX_DEPTH, count, HASH_MUL)
        found = torch.where((size > matched)[:, None], voted, found)
        matched = torch.maximum(matched, size)
    sizes[:requests] = matched
    valid = (found >= 0) & (num_sampled > 0)[:, None]
    torch.where(valid, found, last_sampled[slots, None], out=drafts[:requests])
    num_valid[:requests] = valid.sum(dim=1)


suffix_finalize.on_cpu = partial(
    suffix_finalize.formula, draft_from_corpus=_draft_from_corpus_in_cpp
)


@suffix_finalize.triton_body
def _(call: SimpleNamespace) -> None:
    _triton_search(call, call.blocks, call.radix, is_ngram=False).draft(
        call.last_sampled,
        call.drafts,
        call.num_valid,
        call.sizes,
        corpus=call.corpus_tokens if call.HAS_CORPUS else None,
        table=call.table,
        depth=call.MAX_DEPTH,
        multiplier=call.HASH_MUL,
    )


# These only work together, since ours and vLLM's leave different things in `scratch`.
FAMILY = (ngram_scan, ngram_finalize, suffix_scan, suffix_finalize, corpus.ingest)


def keeps_replies(spec: SpeculativeConfig) -> bool:
    """Tells whether suffix decoding has a corpus of finished replies."""
    return (
        bool(spec.suffix_decoding_corpus_tokens) and spec.suffix_decoding_max_cached_requests != 0
    )


def speculator_for(kind: type, state: SampleState, k: int = K, **options: int) -> Any:
    """Builds vLLM's n-gram or suffix speculator over the histories of a sample state."""
    spec = SimpleNamespace(num_speculative_tokens=k, enable_adaptive_verification=False, **options)
    config = SimpleNamespace(
        speculative_config=spec,
        scheduler_config=SimpleNamespace(max_num_seqs=SLOTS),
        model_config=SimpleNamespace(max_model_len=state.tokens.shape[1]),
    )
    states = SimpleNamespace(
        all_token_ids=SimpleNamespace(gpu=state.tokens),
        total_len=SimpleNamespace(gpu=state.total_len),
        prompt_len=SimpleNamespace(np=state.prompt_len.cpu().numpy()),
        req_id_to_index={str(slot): slot for slot in range(SLOTS)},
    )
    upstream.allow_lookup_speculators_without_triton()
    return kind(config, state.tokens.device, states)


def propose_with(speculator: Any, state: SampleState, kernels: Kernels) -> tuple[Tensor, Tensor]:
    """Drafts with these kernels, and returns the draft tokens and each request's best score."""
    with installed(FAMILY, kernels):
        drafts = speculator.propose(
            state.batch(),
            attn_metadata=None,
            slot_mappings=None,
            last_hidden_states=None,
            aux_hidden_states=None,
            num_sampled=state.num_sampled,
            num_rejected=state.num_rejected,
            last_sampled=state.last_sampled,
            next_prefill_tokens=None,
            temperature=None,
            seeds=None,
        )
    from_upstream = kernels is Kernels.REFERENCE
    return drafts, best_scores(speculator.scratch, speculator.n_blocks, from_upstream)


@joint_sample("ngram")
def _(seed: int, device: torch.device, kernels: Kernels) -> Any:
    state = SampleState(seed).to(device)
    shortest = int(ints(4, low=1))
    sizes = {"prompt_lookup_min": shortest, "prompt_lookup_max": shortest + int(ints(4))}
    return propose_with(speculator_for(NgramGPUSpeculator, state, **sizes), state, kernels)


@joint_sample("suffix")
def _(seed: int, device: torch.device, kernels: Kernels) -> Any:
    state = SampleState(seed).to(device)
    speculator = speculator_for(
        SuffixSpeculator,
        state,
        suffix_decoding_max_tree_depth=(3, 8)[int(ints(2))],
        suffix_decoding_corpus_tokens=(0, 20, 300, 300)[int(ints(4))],
        suffix_decoding_max_cached_requests=9,
    )
    with installed(FAMILY, kernels):
        for _ in range(3):
            speculator.on_requests_finished(set(map(str, range(SLOTS))))
            state.tokens.copy_(ints(3, SLOTS, LENGTH))
    corpus_state = (speculator.corpus, speculator.table, speculator.corpus_head)
    return propose_with(speculator, state, kernels), speculator.num_valid, corpus_state
