"""Each contract has a call that breaks it, and it alone is named."""

from dataclasses import fields, replace
from types import SimpleNamespace

import pytest
import torch

from vllm_ascend_spec.device.base import PagedBatch, SparseMode
from vllm_ascend_spec.device.contracts import CONTRACTS, ContractError, checked


def half(*shape):
    """Never written, so that even a huge one costs nothing."""
    return torch.empty(shape, dtype=torch.bfloat16)


def caches(*shape):
    return dict.fromkeys(("keys", "values"), half(*shape))


def hidden(*shape):
    return torch.zeros(shape, dtype=torch.bool)


TABLE = torch.tensor([[1, 2]], dtype=torch.int32)
VALID = {
    "attention": {
        "query": half(1, 3, 4, 64),
        **caches(4, 128, 128),
        "batch": PagedBatch("BSND", [3], [130], TABLE, SparseMode.MASK, hidden(1, 1, 3, 256)),
        "scale": 1.0,
    },
    "write_kv": {
        "key": half(2, 2, 64),
        "value": half(2, 2, 64),
        **caches(2, 128, 2, 64),
        "slots": torch.tensor([128, 129]),
    },
    "rms_norm": {"x": half(2, 64), "gamma": half(64), "epsilon": 1e-5},
    "add_rms_norm": {"x": half(2, 64), "residual": half(2, 64), "gamma": half(64), "epsilon": 1e-5},
    "rotary": {
        "positions": torch.tensor([0, 7]),
        "query": half(2, 128),
        "key": half(2, 64),
        "cos_sin": half(8, 64),
        "head_size": 64,
        "interleaved": False,
    },
    "swiglu": {"x": half(2, 64)},
    "top_k_top_p": {"logits": torch.zeros(1, 2000), "top_p": torch.ones(1), "top_k": TABLE[0, :1]},
}
# Operator -> words of a rule -> the arguments that break it.
BROKEN = {
    "attention": {
        "all float16": {"query": half(1, 3, 4, 64).float()},
        "are contiguous": {"query": half(1, 4, 3, 64).transpose(1, 2)},
        "on the host": {"kv_lens": torch.tensor([130])},
        "both caches": caches(4, 2, 128, 64),
        "2^31": caches(2**17, 128, 128),
        "block size": caches(4, 16, 128),
        "head size is": {"query": half(1, 3, 4, 8)},
        "64 to a KV head": {"query": half(1, 3, 130, 64)},
        "TND layout": {"layout": "TND"},
        "cumulative": {"query_lens": [4]},
        "262,144": {"kv_lens": [262_145]},
        "covers each": {"kv_lens": [257]},
        "bool, int8": {"mask": half(1, 1, 3, 256)},
        "2048 x 2048": {"mask": hidden(1, 1, 3, 130)},
        "block ids": {"block_table": TABLE + 2},
        "fully masked": {"mask": ~hidden(1, 1, 3, 256)},
    },
    "write_kv": {
        "one type": {"key": half(2, 2, 64).float()},
        "contiguous": {"key": half(2, 2, 128)[..., :64]},
        "dimensions": caches(2, 128, 128),
        "one a row": {"slots": torch.tensor([128])},
        "in the cache": {"slots": torch.tensor([128, -1])},
        "twice": {"slots": torch.tensor([128, 128])},
    },
    "rms_norm": {"one type": {"gamma": torch.ones(64)}, "2 to 8": {"x": half(64)}},
    "add_rms_norm": {
        "one type": {"gamma": torch.ones(64)},
        "empty": {"x": half(0, 64)},
        "shape": {"residual": half(1, 64)},
    },
    "rotary": {
        "one type": {"cos_sin": torch.ones(8, 64)},
        "[tokens": {"query": half(2, 2, 64)},
        "64 bytes": {"cos_sin": half(8, 48)},
        "in the table": {"positions": torch.tensor([0, 8])},
    },
    "swiglu": {
        "float32": {"x": half(2, 64).double()},
        "contiguous": {"x": half(64, 2).T},
        "splits": {"x": half(2, 63)},
    },
    "top_k_top_p": {
        "int32": {"top_k": torch.tensor([1])},
        "each row": {"top_p": torch.ones(2)},
        "p is in": {"top_p": torch.tensor([1.5])},
        "k is in [": {"top_k": torch.tensor([1025]).int()},
    },
}
RULES = [(name, each.rule) for name, (_, contracts) in CONTRACTS.items() for each in contracts]


def call(name, changes):
    reached = dict.fromkeys([*CONTRACTS, "pack_weight", "linear"], lambda *args: "reached")
    of_batch = {f.name: changes[f.name] for f in fields(PagedBatch) if f.name in changes}
    arguments = {key: changes.get(key, value) for key, value in VALID[name].items()}
    if of_batch:
        arguments["batch"] = replace(arguments["batch"], **of_batch)
    return getattr(checked(SimpleNamespace(**reached)), name)(*arguments.values())


@pytest.mark.parametrize("name", CONTRACTS)
def test_a_valid_call_reaches_the_operator(name):
    assert call(name, {}) == "reached"


@pytest.mark.parametrize(("name", "rule"), RULES)
def test_breaking_a_contract_names_it_and_its_source(name, rule):
    (changes,) = (changes for words, changes in BROKEN[name].items() if words in rule)
    with pytest.raises(ContractError) as refusal:
        call(name, changes)
    assert rule in str(refusal.value) and CONTRACTS[name][0] in str(refusal.value)


def test_only_the_host_may_attend_in_float32():
    floats = {key: VALID["attention"][key].float() for key in ("query", "keys", "values")}
    assert call("attention", floats) == "reached"
    with pytest.raises(ContractError, match="all float16"):
        call("attention", {key: value.to("meta") for key, value in floats.items()})
