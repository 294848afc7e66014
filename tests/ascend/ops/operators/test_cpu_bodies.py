"""The C++ operators: right on every instruction set, and closed to wrong arguments."""

import ctypes
import mmap
from itertools import product

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils._pytree import tree_leaves

from tests.support.verification import even_rows, random_batch, settings
from vllm_ascend_spec.ascend.ops.operators.int4_grouped_matmul import scales_and_bias
from vllm_ascend_spec.ascend.ops.operators.table import OPERATORS
from vllm_ascend_spec.ascend.ops.verify import Rule, cpu_body, torch_body
from vllm_ascend_spec.ascend.runtime.emulator import calls
from vllm_ascend_spec.ascend.runtime.emulator.device import native
from vllm_ascend_spec.tools.check.operators import TOLERANCES, relative_error

OPS = native()
sizes = st.integers(1, 70)
query_lens = st.lists(st.integers(1, 20), min_size=1, max_size=3)
latent_heads = st.sampled_from([1, 2, 16, 32])
SPARSE = {"query_lens": query_lens, "count": st.integers(1, 300)}
SHAPES = {
    "linear": {"rows": st.integers(1, 17) | st.just(200), "inputs": sizes, "outputs": sizes},
    "add_adapters": {
        "rows": st.integers(1, 17) | st.just(200),
        **dict.fromkeys(["inputs", "outputs", "rank"], sizes),
    },
    "rms_norm": {"rows": sizes, "size": sizes},
    "add_rms_norm": {"rows": sizes, "size": sizes},
    "swiglu": {"rows": sizes, "size": sizes},
    "choose_experts": {"tokens": sizes, "size": st.integers(8, 40), "k": st.integers(1, 8)},
    "sort_by_expert": {"tokens": sizes, "size": sizes},
    "quant_sort_by_expert": {"tokens": sizes, "size": sizes},
    "quant_grouped_swiglu": {"rows": sizes, "outputs": st.sampled_from([32, 96])},
    "grouped_matmul": {"rows": sizes | st.just(200), "inputs": sizes, "outputs": sizes},
    "mix_experts": {"tokens": sizes, "k": st.integers(1, 8), "size": sizes},
    "dynamic_quant": {"rows": sizes, "size": sizes},
    "static_quant": {"rows": sizes, "size": sizes},
    "quant_matmul": {"rows": st.integers(1, 17) | st.just(200), "inputs": sizes, "outputs": sizes},
    "quant_grouped_matmul": {"rows": sizes | st.just(200), "inputs": sizes, "outputs": sizes},
    "int4_grouped_matmul": {
        "rows": sizes | st.just(200),
        "inputs": sizes,
        "words": st.integers(1, 9),
    },
    "head_matmul": {
        "rows": sizes | st.just(200),
        "heads": st.integers(1, 5),
        "inputs": st.sampled_from([16, 48, 192]),
        "outputs": st.sampled_from([16, 48, 256]),
    },
    "latent_attention": {"query_lens": query_lens, "masked": st.booleans(), "heads": latent_heads},
    **dict.fromkeys(
        ["sparse_attention", "quant_sparse_attention"], SPARSE | {"heads": latent_heads}
    ),
    **dict.fromkeys(["select_keys", "quant_select_keys"], SPARSE | {"heads": st.integers(1, 64)}),
    "rotary": {
        "size": st.sampled_from([64, 96, 128]),
        "rotated": st.sampled_from([32, 64]),
        "interleaved": st.booleans(),
    },
    "attention": {
        "query_lens": st.lists(st.integers(1, 40), min_size=1, max_size=3),
        "masked": st.booleans(),
        "size": st.sampled_from([32, 64, 96, 128]),
        "window": st.none() | st.integers(1, 200),
        "heads": st.sampled_from([(1, 1), (9, 3), (4, 4)]),
    },
}


@pytest.mark.parametrize("name", [name for name, each in OPERATORS.items() if each.on_cpu])
@given(st.data(), st.sampled_from(list(TOLERANCES)), st.integers(0, 99))
def test_an_operator_gives_its_formula(instruction_set, name, data, dtype, seed):
    operator, shape = OPERATORS[name], data.draw(st.fixed_dictionaries(SHAPES.get(name, {})))
    torch.manual_seed(seed)
    call = data.draw(st.sampled_from(list(operator.sample_inputs.values())))(dtype, **shape)
    assert relative_error(operator, call, torch.device("cpu")) <= TOLERANCES[dtype]


@given(st.integers(0, 999), st.sampled_from(Rule), st.booleans(), st.integers(2, 1100))
def test_verification_gives_its_definition(instruction_set, seed, rule, full_drafts, vocab):
    batch = random_batch(seed, rule, full_drafts, vocab, list(TOLERANCES)[seed % 3])
    assert torch.equal(cpu_body.verify(*batch).tokens, torch_body.verify(*batch).tokens)


@pytest.mark.parametrize(
    ("requests", "filters"), [(1, {}), (24, {}), (8, {"top_p": 0.9}), (8, {"top_k": 50})]
)
def test_a_far_token_of_a_large_vocabulary_wins_when_it_should(instruction_set, requests, filters):
    """Half of the mass is in a tail that only the rarest noise lifts to the peak."""
    torch.manual_seed(requests)
    logits = (
        torch.randn(requests, 1, 70_001).mul_(0.5).sub_(11.3).index_fill_(2, torch.tensor(7), 0)
    )
    rows = even_rows(logits.bfloat16(), torch.zeros(requests, 0))
    sampling = settings(requests, 70_001, any_filtered=bool(filters), **filters)
    tokens = cpu_body.verify(rows, sampling).tokens
    assert torch.equal(tokens, torch_body.verify(rows, sampling).tokens)
    assert requests == 1 or "top_k" in filters or 0 < (tokens != 7).sum() < requests


@pytest.mark.parametrize("dtype", TOLERANCES)
@pytest.mark.parametrize("inputs", [300, 301])  # bfloat16 goes in pairs where it can
def test_a_row_gets_the_same_bits_alone_and_among_others(instruction_set, dtype, inputs):
    torch.manual_seed(0)
    x, weight = torch.randn(200, inputs).to(dtype), torch.randn(170, inputs).to(dtype)
    # Large terms that cancel, so that another order of sums shows even in 16 bits.
    x[:, 0], x[:, -1], weight[:, 0], weight[:, -1] = 1024, 1024, 1024, -1024
    packed = OPS.pack(weight)
    alone = torch.cat([OPS.linear(row, packed, 170, None) for row in x.split(1)])
    for rows in (*range(2, 27), 200):  # each count is cut into tiles in its own way
        assert torch.equal(OPS.linear(x[:rows], packed, 170, None), alone[:rows])


@pytest.mark.parametrize("dtype", TOLERANCES)
def test_an_experts_row_gets_the_bits_of_a_linear_layer(instruction_set, dtype):
    torch.manual_seed(0)
    x, weight = torch.randn(200, 301).to(dtype), torch.randn(4, 70, 301).to(dtype)
    x[:, 0], x[:, -1], weight[..., 0], weight[..., -1] = 1024, 1024, 1024, -1024
    parts = zip(x.split([1, 0, 14, 185]), weight, strict=True)
    apart = torch.cat([OPS.linear(rows, OPS.pack(own), 70, None) for rows, own in parts])
    counts = torch.tensor([1, 0, 14, 185])
    assert torch.equal(OPS.grouped_matmul(x, OPS.pack_experts(weight), counts, 70), apart)


def test_int8_sums_are_exact_for_any_number_of_rows(instruction_set):
    torch.manual_seed(0)
    x, weight = (torch.randint(-128, 128, (rows, 301), dtype=torch.int8) for rows in (200, 170))
    x[:2], weight[:2] = torch.tensor([[-128], [127]]), torch.tensor([[-128], [127]])
    packed, exact = OPS.pack_int8(weight[None]), (x.long() @ weight.long().T).float()
    for rows in (*range(1, 27), 200):
        found = OPS.quant_matmul(x[:rows], packed, torch.ones(170), None, None, torch.float32)
        assert torch.equal(found, exact[:rows])


@pytest.mark.parametrize("dtype", TOLERANCES)
def test_an_int8_row_is_scaled_to_the_same_bits_alone_and_among_others(instruction_set, dtype):
    torch.manual_seed(0)
    x, weight = torch.randn(30, 301).to(dtype), torch.randint(-128, 128, (1, 170, 301)).char()
    packed, scales, bias = OPS.pack_int8(weight), torch.rand(170) / 99, torch.randn(170)

    def layer(rows):
        rounded, token_scales = OPS.dynamic_quant(rows)
        return OPS.quant_matmul(rounded, packed, scales, token_scales, bias, dtype)

    alone = torch.cat([layer(row) for row in x.split(1)])
    assert all(torch.equal(layer(x[:rows]), alone[:rows]) for rows in range(2, 31))


def test_rounding_takes_a_tie_to_the_even_saturates_and_passes_on_a_nan(instruction_set):
    x = torch.tensor([[0.5, 1.5, -2.5, 126.6, 127], [0, 0, 0, 0, 0], [1, torch.nan, 0, 0, 0]])
    rounded, scales = OPS.dynamic_quant(x)
    assert rounded[:2].tolist() == [[0, 2, -2, 127, 127], [0] * 5]
    assert scales[:2].tolist() == [1, 0] and scales[2].isnan()
    far = torch.tensor([[torch.inf, -torch.inf, 1e9, -300, 2.5]])
    assert OPS.static_quant(far, *torch.ones(2, 5)).tolist() == [[127, -128, 127, -128, 4]]


def test_only_the_weights_of_experts_with_rows_are_read():
    packed = OPS.pack_experts(torch.ones(4, 256, 256))
    with mmap.mmap(-1, packed.nbytes) as memory:
        memory.madvise(mmap.MADV_NOHUGEPAGE)
        untouched = torch.frombuffer(memory, dtype=packed.dtype).view_as(packed)
        OPS.grouped_matmul(torch.ones(5, 256), untouched, torch.tensor([0, 2, 0, 3]), 256)
        pages = (ctypes.c_uint8 * (packed.nbytes // mmap.PAGESIZE))()
        start, size = ctypes.c_void_p(untouched.data_ptr()), ctypes.c_size_t(packed.nbytes)
        assert ctypes.CDLL(None).mincore(start, size, pages) == 0
        del untouched
    assert torch.tensor(list(pages)).view(4, -1).float().mean(dim=1).tolist() == [0, 1, 0, 1]


@pytest.mark.parametrize("dtype", TOLERANCES)
def test_a_query_gets_the_same_bits_whatever_its_drafts_and_the_slack(instruction_set, dtype):
    torch.manual_seed(0)
    context, table = 90, torch.arange(4).int()[None]
    query, caches = torch.randn(1, 70, 6, 64).to(dtype), torch.randn(2, 4, 128, 128).to(dtype)
    caches.flatten(1, 2)[:, context + 70 :] = torch.nan
    hidden = (torch.arange(512) > context + torch.arange(70)[:, None])[None, None]

    def attend(first, end, slack=None):
        mask = None if slack is None else hidden[:, :, first:end]
        rest = ([end - first], 0.2, 512, [context + end + (slack or 0)])
        return call("attention", [query[:, first:end], *caches, table, mask, *rest])

    alone = torch.cat([attend(row, row + 1) for row in range(70)], dim=1)
    for rows, slack in product((1, 2, 3, 5, 7, 16, 17, 70), (None, 0, 300)):
        assert torch.equal(attend(0, rows, slack), alone[:, :rows])


@pytest.mark.parametrize("dtype", TOLERANCES)
@pytest.mark.parametrize("heads", [4, 32])
def test_a_latent_query_gets_the_same_bits_whatever_its_drafts(instruction_set, dtype, heads):
    torch.manual_seed(0)
    context, table = 90, torch.arange(4).int()[None]
    queries = [torch.randn(1, 40, heads, size).to(dtype) for size in (512, 64)]
    caches = [torch.randn(4, 128, size).to(dtype) for size in (512, 64)]
    hidden = (torch.arange(512) > context + torch.arange(40)[:, None])[None, None]

    def attend(first, end, slack=None):
        mask = None if slack is None else hidden[:, :, first:end]
        rest = table, mask, [end - first], 0.1, [context + end + (slack or 0)]
        return call("latent_attention", [*(q[:, first:end] for q in queries), *caches, *rest])

    alone = torch.cat([attend(row, row + 1) for row in range(40)], dim=1)
    for rows, slack in product((1, 2, 3, 5, 16, 17, 40), (None, 0, 300)):
        assert torch.equal(attend(0, rows, slack), alone[:, :rows])


@pytest.mark.parametrize("name", ["select_keys", "quant_select_keys"])
def test_a_row_selects_the_same_keys_alone_and_among_others(instruction_set, name):
    """The context is long enough for the threads to share a lone row's keys."""
    torch.manual_seed(0)
    whole = OPERATORS[name].sample_inputs["verify"](torch.bfloat16, query_lens=[6])
    whole["block_table"] = torch.randint(len(whole["keys"]), (1, 20)).int()  # so scores tie too

    def select(first, end):
        own = {n: t[first:end] for n, t in whole.items() if n.startswith(("query", "weights"))}
        lengths = {"query_ends": [end - first], "kv_lens": [2500 + end]}
        own |= {name: torch.tensor(each).int() for name, each in lengths.items()}
        return getattr(OPS, name)(*(whole | own).values())

    assert torch.equal(torch.cat([select(row, row + 1) for row in range(6)]), select(0, 6))


def test_int4_weights_give_the_bits_of_the_same_integers_in_int8(instruction_set):
    torch.manual_seed(0)
    steps, x = (
        torch.randint(-8, 8, (2, 301, 168)).char(),
        torch.randint(-127, 128, (203, 301)).char(),
    )
    steps[:, :, :2], x[:2] = torch.tensor([-8, 7]), torch.tensor([[-127], [127]])
    words = (steps[..., 1::2] << 4 | steps[..., ::2] & 15).view(torch.int32)
    scales, token_scales = torch.rand(2, 168).bfloat16().float(), torch.rand(203)
    int4 = OPS.pack_int4(words), *scales_and_bias(words, scales)
    int8 = OPS.pack_int8(steps.mT.contiguous()), scales
    for rows in (*range(1, 15), 200):
        counts, own = torch.tensor([rows, 3]), (x[: rows + 3], token_scales[: rows + 3])
        wanted = OPS.quant_grouped_matmul(own[0], *int8, own[1], None, counts, torch.float32)
        found = OPS.int4_grouped_matmul(own[0].clone(), *int4, own[1], counts, torch.float32)
        assert torch.equal(found, wanted)


@pytest.mark.parametrize("requests", [1, 64])
def test_verification_allocates_only_its_verdict(requests):
    rows = even_rows(torch.randn(requests, 5, 4000).bfloat16(), torch.zeros(requests, 4))
    sampling = settings(requests, 4000, top_k=50, top_p=0.9)
    with torch.profiler.profile(profile_memory=True) as profile:
        verdict = cpu_body.verify(rows, sampling)
    allocated = sum(max(event.self_cpu_memory_usage, 0) for event in profile.events())
    assert allocated == sum(tensor.nbytes for tensor in verdict)


def valid_calls():
    x, cache, ids = torch.ones(2, 64), torch.ones(2, 128, 64), torch.arange(2)
    table, mask = torch.tensor([[1]]).int(), torch.zeros(1, 1, 2, 128, dtype=torch.bool)
    rows, s = even_rows(torch.ones(2, 2, 8), torch.ones(2, 1)), settings(2, 8)
    per_slot = [s.temperature, s.top_k, s.top_p, s.min_p, s.seeds, s.seeded]
    int8, packed = torch.ones(2, 65).char(), OPS.pack_int8(torch.ones(2, 40, 65).char())
    scales, two, dtype = torch.ones(2, 40), torch.ones(2), torch.float32
    recurrent = -torch.ones(2, 42), torch.ones(2, 3, 42), torch.ones(2, 1, 4, 32)
    spans = torch.tensor([[1, 0, 2, 1, 0, 2]]).int()
    latents, ropes = torch.ones(2, 128, 512), torch.ones(2, 128, 64)
    queries = torch.ones(2, 1, 512), torch.ones(2, 1, 64)
    lengths, chosen = (torch.tensor([2]).int(), torch.tensor([5]).int()), torch.ones(2, 1, 3).int()
    index = torch.ones(2, 2, 128), torch.ones(2, 128, 128), torch.ones(2, 2)
    halves = torch.ones(2, 2).half(), torch.ones(2, 2).half(), torch.ones(2, 128, 1).half()
    int4 = OPS.pack_int4(torch.ones(2, 65, 5).int()), torch.ones(2, 1, 40).long(), scales
    return {
        "latent_attention": [
            *(q[None] for q in queries),
            latents,
            ropes,
            table,
            mask,
            [2],
            1.0,
            [5],
        ],
        "sparse_attention": [*queries, latents, ropes, chosen, table, *lengths, 1.0],
        "quant_sparse_attention": [
            *(torch.ones(2, 1, 576), torch.ones(2, 128, 784).char()),
            *(chosen, table, *lengths, 1.0),
        ],
        "select_keys": [*index, table, *lengths, 3],
        "quant_select_keys": [index[0].char(), index[1].char(), *halves, table, *lengths, 3],
        "head_matmul": [x.view(2, 2, 32), OPS.pack_experts(torch.ones(2, 40, 32)), 40],
        "write_rows": [cache[0].clone(), ids, x],
        "int4_grouped_matmul": [int8.clone(), *int4, two, torch.ones(2).long(), dtype],
        "linear": [x, OPS.pack(torch.ones(40, 64)), 40, torch.ones(40)],
        "add_adapters": [
            *(torch.ones(2, 65), x, OPS.pack(torch.ones(16, 64)), OPS.pack(torch.ones(65, 16))),
            *(torch.eye(2).bool(), 8),
        ],
        "attention": [x.view(1, 2, 1, 64), cache, cache, table, mask, [2], 1.0, 9, [5]],
        "write_kv": [x[:, None], x[:, None], cache[:, :, None], cache[:, :, None], ids],
        "rms_norm": [x, x[0], 1e-5],
        "add_rms_norm": [x, x, x[0], 1e-5],
        "rotary": [ids, x, x, x, 64, False],
        "swiglu": [x],
        "choose_experts": [x, x[0], 2, 2, 1, True],
        "sort_by_expert": [x, torch.tensor([[0, 1], [2, 0]]).int(), 3, 0, 3],
        "grouped_matmul": [x, OPS.pack_experts(torch.ones(2, 40, 64)), torch.ones(2).long(), 40],
        "mix_experts": [x, ids.int(), torch.ones(1, 2)],
        "delta_rule": [*recurrent, spans, torch.ones(2, 1, 32)],
        "dynamic_quant": [x],
        "static_quant": [x, x[0], x[1]],
        "quant_matmul": [int8, packed[:1], scales[0], two, scales[1], dtype],
        "quant_grouped_matmul": [
            int8,
            packed,
            scales,
            two,
            scales.int(),
            torch.ones(2).long(),
            dtype,
        ],
        "verify": [rows.logits, torch.ones(2, 1, 8), *rows[1:6], *per_slot, 1, 2],
    }


def by_place_and_name(name, arguments):
    if name in ("attention", "latent_attention"):
        return arguments[:-1], {"actual_seq_lengths_kv": arguments[-1]}
    return arguments, {}


def call(name, arguments):
    args, kwargs = by_place_and_name(name, arguments)
    return getattr(OPS, name)(*args, **kwargs)


def recorded(name, arguments, outputs):
    operator = getattr(OPS, name).default
    return calls.Run([calls.record(operator, *by_place_and_name(name, arguments), outputs)])


def tensors_in(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


OVERWRITE_AN_INPUT = {"int4_grouped_matmul", "add_adapters"}  # So a second call would differ.


@pytest.mark.parametrize("name", sorted(valid_calls().keys() - OVERWRITE_AN_INPUT))
def test_a_recorded_call_works_on_what_its_tensors_hold_when_it_runs(name):
    torch.manual_seed(0)
    arguments = valid_calls()[name]
    outputs = [torch.full_like(each, -9) for each in tensors_in(call(name, arguments))]
    run = recorded(name, arguments, outputs)
    for _ in range(2):
        next(t for t in tensors_in(arguments) if t.is_floating_point()).normal_()
        run()
        found = [each.clone() for each in outputs + tensors_in(arguments)]
        expected = tensors_in([call(name, arguments), arguments])
        torch.testing.assert_close(found, expected, rtol=0, atol=0)


def test_a_recorded_call_is_checked_each_time_it_runs():
    arguments = valid_calls()["rotary"]
    good = call("rotary", arguments)
    for wrong in ([good[0]], [good[0], good[1][:1]], [good[0], good[1].half()]):
        with pytest.raises(RuntimeError, match="destination"):
            recorded("rotary", arguments, wrong)()
    run = recorded("rotary", arguments, list(good))
    run()
    arguments[0][0] = 1000
    with pytest.raises(RuntimeError, match="out of the range"):
        run()
    assert call("swiglu", [good[0]]).shape == (2, 32)  # no destination is left behind


def test_only_a_copy_of_whole_rows_is_recorded():
    source, to, copy = torch.randn(3, 5, 4), torch.zeros(3, 2, 4), torch.ops.aten.copy_.default
    calls.Run([calls.record(copy, (to, source[:, 1:3]), {}, [])])()
    assert torch.equal(to, source[:, 1:3])
    for other in (source[:, ::3], source[:1, :2], source[:, :2].half(), 1.0):
        assert calls.record(copy, (to, other), {}, []) is None
    assert calls.record(copy, (source[:, :2], to), {}, []) is None


SPOILERS = {
    "type": lambda t: t.double(),
    "shape": lambda t: t[..., 1:].contiguous(),
    "stride": lambda t: t.repeat_interleave(2, dim=-1)[..., ::2] if t.numel() > 1 else t.double(),
}
TENSORS = [
    (name, place)
    for name, arguments in valid_calls().items()
    for place, argument in enumerate(arguments)
    if isinstance(argument, torch.Tensor)
]
ANY_WIDTH = {("dynamic_quant", 0), ("sort_by_expert", 0), ("sort_by_expert", 1), ("mix_experts", 0)}
ANY_WIDTH |= {("sparse_attention", 4), ("quant_sparse_attention", 2)}


@pytest.mark.parametrize("spoiler", SPOILERS)
def test_a_wrong_tensor_in_any_place_is_refused(spoiler):
    for name, place in TENSORS:
        if spoiler == "shape" and (name, place) in ANY_WIDTH:
            continue
        arguments = valid_calls()[name]
        call(name, arguments)
        arguments[place] = SPOILERS[spoiler](arguments[place])
        with pytest.raises(RuntimeError, match=r"must|out of the range"):
            call(name, arguments)


@pytest.mark.parametrize("index", [-2, 1000])
@pytest.mark.parametrize(
    ("name", "place"),
    [("attention", place) for place in (3, 5, 8)]
    + [("verify", place) for place in (2, 4, 5, 6)]
    + [("write_kv", 4), ("rotary", 0)]
    + [("sort_by_expert", 1), ("grouped_matmul", 2), ("mix_experts", 1)]
    + [
        ("quant_grouped_matmul", 5),
        ("delta_rule", 3),
        ("int4_grouped_matmul", 5),
        ("write_rows", 1),
    ]
    + [("latent_attention", place) for place in (4, 6, 8)]
    + [("sparse_attention", place) for place in (5, 6, 7)]
    + [("select_keys", place) for place in (3, 4, 5)],
)
def test_an_index_out_of_range_is_refused(name, place, index):
    arguments = valid_calls()[name]
    old = arguments[place]
    arguments[place] = [index] if isinstance(old, list) else torch.full_like(old, index)
    with pytest.raises(RuntimeError, match="out of the range"):
        call(name, arguments)
