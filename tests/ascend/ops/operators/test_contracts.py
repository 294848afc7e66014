"""Each contract of each operator has a call that breaks it, and it alone is named."""

from types import SimpleNamespace

import pytest
import torch

from vllm_ascend_spec.ascend.ops.operators.attention import attention
from vllm_ascend_spec.ascend.ops.operators.table import OPERATORS
from vllm_ascend_spec.ascend.runtime.emulator.audit import ContractError

RULES = {
    f"{name}: {contract.rule}": (operator, contract)
    for name, operator in OPERATORS.items()
    for contract in operator.contracts
}


def first_case(operator, dtype=torch.bfloat16):
    return next(iter(operator.sample_inputs.values()))(dtype)


def test_each_file_holds_the_operator_of_its_name_and_a_vendors_operator_has_contracts():
    for name, operator in OPERATORS.items():
        assert operator.name == name and operator.sample_inputs
        assert bool(operator.contracts) == bool(operator.page)


@pytest.mark.parametrize(("operator", "contract"), RULES.values(), ids=RULES)
def test_breaking_a_contract_names_it_and_its_source(operator, contract):
    operator.check(call := first_case(operator))
    with pytest.raises(ContractError) as refusal:
        operator.check(call | contract.broken_by(SimpleNamespace(**call)))
    assert contract.rule in str(refusal.value) and operator.page in str(refusal.value)


def test_only_the_cpu_may_attend_in_float32():
    attention.check(call := first_case(attention, torch.float32))
    elsewhere = {name: call[name].to("meta") for name in ("query", "keys", "values")}
    with pytest.raises(ContractError, match="all float16"):
        attention.check(call | elsewhere)


@pytest.mark.parametrize("poison", [torch.nan, torch.inf])
@pytest.mark.parametrize("cache", ["keys", "values"])
@pytest.mark.parametrize(
    ("case", "place", "is_read"),
    [
        ("decode, head 64", -1, True),  # a rejected draft's, under the host's bound
        ("decode, head 64", 0, False),  # just past that bound
        ("decode, head 64, window", -30, True),
        ("prefill, head 64, window", -60, True),
        ("prefill, head 128, window", -60, True),
    ],
)
def test_one_bad_value_under_a_hidden_key_is_refused(case, place, is_read, cache, poison):
    torch.manual_seed(0)
    call = attention.sample_inputs[case](torch.bfloat16)
    column, row = divmod(call["actual_seq_lengths_kv"][1] + place, 128)
    call[cache][call["block_table"][1, column], row, 5] = poison
    if not is_read:
        return attention.check(call)
    with pytest.raises(ContractError, match="multiplied by zero"):
        attention.check(call)


@pytest.mark.parametrize("trap", ["cumulative", "two dimensions", "overwrites"])
def test_the_cpu_refuses_each_trap_of_w4a8(trap):
    operator = OPERATORS["int4_grouped_matmul"]
    call = first_case(operator)
    call["weight"] = operator.packs["weight"](call["weight"])
    fresh = call["x"].clone()
    operator(*call.values())
    traps = {
        "cumulative": {"x": fresh, "counts": call["counts"].cumsum(dim=0)},
        "two dimensions": {"x": fresh, "scales": call["scales"][:, 0]},
        "overwrites": {},
    }
    with pytest.raises(ContractError, match=trap):
        operator(*(call | traps[trap]).values())
