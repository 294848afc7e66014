from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.support.verification import BODIES, delivered, even_rows, random_batch, settings
from vllm_ascend_spec.ascend.ops.verify import Rule, ascend_kernels

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
seeds = st.integers(0, 2**31)
dtypes = st.sampled_from([torch.bfloat16, torch.float16, torch.float32])
every_body = pytest.mark.parametrize("body", BODIES.values(), ids=BODIES)
every_rule = pytest.mark.parametrize("rule", Rule, ids=lambda rule: rule.name)


def assert_same(got, wanted):
    for name in ("tokens", "num_tokens", "unusable"):
        assert getattr(got, name).tolist() == getattr(wanted, name).tolist(), name


@every_rule
@given(seeds, st.booleans(), dtypes, st.sampled_from([1, 7, 300, 512, 4099, 40_001]))
def test_cpp_agrees_with_the_definition(rule, seed, full_drafts, dtype, vocab):
    batch = random_batch(seed, rule, full_drafts, vocab, dtype)
    assert_same(BODIES["cpp"](*batch), BODIES["torch"](*batch))


@every_rule
@pytest.mark.parametrize("full_drafts", [False, True])
@pytest.mark.parametrize("seed, vocab", [(0, 300), (1, 300), (2, 7), (3, 4099)])
def test_ascend_kernel_agrees_with_cpp(rule, full_drafts, seed, vocab):
    dtype = (torch.float32, torch.bfloat16, torch.float16)[seed % 3]
    batch = random_batch(seed, rule, full_drafts, vocab, dtype)
    assert_same(BODIES["ascend"](*batch), BODIES["cpp"](*batch))


@pytest.mark.parametrize("temperature", [0, 1])
def test_bodies_agree_at_a_real_vocabulary(temperature):
    torch.manual_seed(0)
    logits = (3 * torch.randn(1, 2, 151_936)).bfloat16()
    rows = even_rows(logits, logits[:, :1].argmax(dim=-1))
    sampling = settings(1, 151_936, temperature, any_filtered=False)
    for body in ("cpp", "ascend"):
        assert_same(BODIES[body](rows, sampling), BODIES["torch"](rows, sampling))


@every_body
def test_greedy_keeps_drafts_up_to_the_first_miss_and_corrects_it(body):
    logits = torch.nn.functional.one_hot(torch.tensor([[3, 1, 4, 5]] * 4), 8).float()
    drafts = torch.tensor([[3, 1, 4], [3, 2, 4], [0, 1, 4], [3, -1, 4]])
    verdict = body(even_rows(logits, drafts), settings(4, 8, temperature=0))
    assert delivered(verdict) == [[3, 1, 4, 5], [3, 1], [3], [3, 1]]


@every_rule
def test_cpp_reads_no_row_past_the_first_rejection(rule):
    logits = torch.nn.functional.one_hot(torch.tensor([[3, 1, 4, 5]] * 3), 8).float().log()
    drafts = torch.tensor([[3, 1, 4], [3, 2, 4], [0, 1, 4]])
    for temperature in (0, 1):
        verdict = BODIES["cpp"](even_rows(logits, drafts), settings(3, 8, temperature, rule=rule))
        assert verdict.rows_read.tolist() == verdict.num_tokens.tolist() == [4, 2, 1]


@every_body
@every_rule
def test_a_seeded_request_gets_plain_decodings_tokens_whatever_is_drafted(body, rule):
    rows, sampling = random_batch(5, rule, full_drafts=True)
    rows = rows._replace(sizes=None)
    sampling = replace(sampling, seeded=torch.ones_like(sampling.seeded))
    alone = [
        rows._replace(
            first_rows=rows.first_rows[:1] + step, end_rows=rows.first_rows[:1] + step + 1
        )
        for step in range(4)
    ]
    plain = [int(body(row._replace(slots=rows.slots[:1]), sampling).tokens[0, 0]) for row in alone]
    for good in range(4):
        rows.inputs[1:4] = torch.tensor([*plain[:good], *[(t + 1) % 300 for t in plain[good:3]]])
        assert delivered(body(rows, sampling))[0] == plain[: good + 1]


@every_body
@every_rule
@pytest.mark.parametrize("poison", [torch.nan, -torch.inf, torch.inf])
def test_an_unusable_row_gives_a_token_in_range_and_is_counted(body, rule, poison):
    torch.manual_seed(0)
    wanted = torch.randint(1, 40, (4, 4))
    logits = torch.nn.functional.one_hot(wanted, 40).float() * 60
    for request, step in enumerate([0, 2, 3]):
        logits[request, step] = poison
    sampling = settings(4, 40, top_k=5, top_p=0.9, rule=rule)
    sampling.temperature[0] = 0
    verdict = body(even_rows(logits, wanted[:, :3]), sampling)
    assert verdict.unusable.tolist() == [1, 1, 1, 0]
    for request, (tokens, kept) in enumerate(zip(delivered(verdict), [0, 2, 3, 3], strict=True)):
        assert tokens[:-1] == wanted[request, :kept].tolist() and 0 <= tokens[-1] < 40
    assert delivered(verdict)[3] == wanted[3].tolist()


@every_body
def test_scattered_nans_count_as_impossible_tokens(body):
    logits = torch.tensor([[[torch.nan, 1.0, 50.0, torch.nan]]] * 2)
    sampling = settings(2, 4)
    sampling.temperature[0] = 0
    verdict = body(even_rows(logits, torch.zeros(2, 0)), sampling)
    assert delivered(verdict) == [[2], [2]] and not verdict.unusable.any()


@every_body
def test_an_empty_batch_gives_an_empty_verdict(body):
    verdict = body(even_rows(torch.zeros(0, 3, 8), torch.zeros(0, 2)), settings(1, 8))
    assert verdict.tokens.shape == (0, 3) and verdict.num_tokens.shape == (0,)


def test_cpp_gives_the_same_tokens_on_any_number_of_threads():
    batch, threads = random_batch(3, Rule.BLOCK, True, vocab=40_001), torch.get_num_threads()
    try:
        verdicts = []
        for count in (1, 3, 8):
            torch.set_num_threads(count)
            verdicts.append(delivered(BODIES["cpp"](*batch)))
    finally:
        torch.set_num_threads(threads)
    assert verdicts[0] == verdicts[1] == verdicts[2]


def test_ascend_spreads_one_request_over_all_vector_cores_in_three_launches(monkeypatch):
    grids = []

    class Watched:
        def __init__(self, kernel):
            self.kernel = kernel

        def __getitem__(self, grid):
            grids.append(grid)
            return self.kernel[grid]

    for name in ("trim_rows", "find_cutoffs", "scan_rows", "scan_residuals", "decide"):
        monkeypatch.setattr(ascend_kernels, name, Watched(getattr(ascend_kernels, name)))
    rows = even_rows(torch.randn(1, 5, 32_000), torch.zeros(1, 4))
    BODIES["ascend"](rows, settings(1, 32_000, temperature=0, any_sampled=False))
    assert grids == [(1,), (40,), (1,)]
