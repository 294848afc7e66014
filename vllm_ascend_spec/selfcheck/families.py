"""Cases for the stand-ins that only work together: block tables, n-gram and suffix."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from types import SimpleNamespace
from typing import Any

import torch
from vllm.v1.worker.gpu.block_table import BlockTables
from vllm.v1.worker.gpu.spec_decode.ngram.speculator import NgramGPUSpeculator
from vllm.v1.worker.gpu.spec_decode.suffix.speculator import SuffixSpeculator

from vllm_ascend_spec import upstream
from vllm_ascend_spec.kernels.bookkeeping.block_tables import TensorBlockTables
from vllm_ascend_spec.kernels.bookkeeping.table import STAND_INS, locate
from vllm_ascend_spec.kernels.bookkeeping.world import LENGTH, SLOTS, K, World, ints

LOOKUP = [name for name in STAND_INS if ".ngram." in name or ".suffix." in name]


def _world(seed: int, where: torch.device) -> World:
    """The same on any device."""
    world = World(seed)
    for name, value in vars(world).items():
        if isinstance(value, torch.Tensor):
            setattr(world, name, value.to(where))
    return world


def block_tables(seed: int, where: torch.device, ours: bool) -> Any:
    w, blocks = _world(seed, where), ints(99, SLOTS, 2, 12).tolist()
    slots = w.slots.masked_fill((ints(5, w.requests) == 0).to(where), -1)
    kind = TensorBlockTables if ours else BlockTables
    tables = kind([4, 8], SLOTS, 96, [12, 12], where, sliding_window_reach=[9, 0])
    for part in (slice(0, 5), slice(5, 12)):
        for slot, groups in enumerate(blocks):
            tables.append_block_ids(slot, [ids[part] for ids in groups], overwrite=not part.start)
        tables.apply_staged_writes()
    gathered = tables.gather_block_tables(w.slots, SLOTS, num_computed_tokens=w.computed)
    return gathered, tables.compute_slot_mappings(slots, w.starts, w.positions, w.num_tokens + 3)


def _lookup_kernels(ours: bool) -> AbstractContextManager[None]:
    upstream.allow_lookup_speculators_without_triton()
    return upstream.standing_in({locate(n): STAND_INS[n].function for n in LOOKUP if ours})


def _speculator(kind: type, w: World, **options: int) -> Any:
    spec = SimpleNamespace(num_speculative_tokens=K, enable_adaptive_verification=False, **options)
    config = SimpleNamespace(
        speculative_config=spec,
        scheduler_config=SimpleNamespace(max_num_seqs=SLOTS),
        model_config=SimpleNamespace(max_model_len=LENGTH),
    )
    states = SimpleNamespace(
        all_token_ids=SimpleNamespace(gpu=w.tokens),
        total_len=SimpleNamespace(gpu=w.total_len),
        prompt_len=SimpleNamespace(np=w.prompt_len.cpu().numpy()),
        req_id_to_index={str(slot): slot for slot in range(SLOTS)},
    )
    return kind(config, w.tokens.device, states)


def _propose(speculator: Any, w: World) -> torch.Tensor:
    outcome = (w.num_sampled, w.num_rejected, w.last_sampled)
    return speculator.propose(w.batch(), None, None, None, None, *outcome, None, None, None)


def ngram(seed: int, where: torch.device, ours: bool) -> Any:
    w, shortest = _world(seed, where), int(ints(4, low=1))
    sizes = {"prompt_lookup_min": shortest, "prompt_lookup_max": shortest + int(ints(4))}
    with _lookup_kernels(ours):
        speculator = _speculator(NgramGPUSpeculator, w, **sizes)
        return _propose(speculator, w), speculator.scratch.amax(dim=1)


def suffix(seed: int, where: torch.device, ours: bool) -> Any:
    w = _world(seed, where)
    with _lookup_kernels(ours):
        speculator = _speculator(
            SuffixSpeculator,
            w,
            suffix_decoding_max_tree_depth=(3, 8)[int(ints(2))],
            suffix_decoding_corpus_tokens=(0, 20, 300, 300)[int(ints(4))],
            suffix_decoding_max_cached_requests=9,
        )
        for _ in range(3):
            speculator.on_requests_finished(set(map(str, range(SLOTS))))
            w.tokens.copy_(ints(3, SLOTS, LENGTH))
        state = (speculator.corpus, speculator.table, speculator.corpus_head)
        return _propose(speculator, w), speculator.num_valid, state


# Name -> run(seed, device, ours), which returns what our kernels and upstream's must agree on.
FAMILIES: dict[str, Callable[[int, torch.device, bool], Any]] = {
    "block tables": block_tables,
    "ngram": ngram,
    "suffix": suffix,
}
