"""The tiny checkpoints keep the promises that the other tests here rest on."""

from functools import partial

import pytest
import torch
import transformers

from tests.support import inside
from tests.support.vendor_engine import checkpoints, on_vllm_ascend
from tests.support.vendor_engine.checkpoints import ALPHABET, FAMILIES, USUAL, VOCAB
from tests.support.vendor_engine.operators import attention, recurrent

pytestmark = pytest.mark.slow
PROMPT = list(range(100, 120))


def load(family, dtype=torch.float32, **changes):
    folder = checkpoints.target(family)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=dtype, **changes)
    return model.requires_grad_(False)


def random_tokens(*shape):
    return torch.randint(VOCAB, shape, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize("family", FAMILIES)
def test_no_rounding_decides_a_token(family):
    text = random_tokens(1, 512)
    best = load(family)(text).logits.topk(2)
    assert -best.values.diff().max() > 2.5
    assert load(family, torch.bfloat16)(text).logits.argmax(dim=2).equal(best.indices[..., 0])


@pytest.mark.parametrize("family", FAMILIES)
def test_replies_are_often_usual_do_not_loop_and_depend_on_distant_tokens(family):
    model, prompts = load(family), random_tokens(2, 150)
    prompts[1, 80:] = prompts[0, 80:]
    options = {"attention_mask": torch.ones_like(prompts), "eos_token_id": None, "pad_token_id": 0}
    replies = model.generate(prompts, max_new_tokens=64, **options)[:, 150:] - ALPHABET[0]
    assert 0.4 < (USUAL[replies[:, :-1]] == replies[:, 1:]).float().mean() < 0.8
    assert all(len(each.unfold(0, 8, 1).unique(dim=0)) > 32 for each in replies)
    assert not replies[0].equal(replies[1])


def test_the_indexers_choice_changes_tokens():
    text = random_tokens(1, 150)
    sparse, dense = (load("glm5", index_topk=k)(text).logits.argmax(dim=2) for k in (48, 2048))
    assert sparse[:, :48].equal(dense[:, :48]) and not sparse.equal(dense)


@pytest.fixture(scope="module")
def engine():
    folder, spec = checkpoints.qwen3_5_beside_vision(), checkpoints.spec("qwen3.5")
    with on_vllm_ascend(folder, spec, alone=True, language_model_only=True) as started:
        yield started


def reply(llm, fault=None):
    with pytest.MonkeyPatch.context() as patch:
        if fault:
            fault(patch)
        return inside.generate(llm, [PROMPT], [{"temperature": 0, "max_tokens": 32}])


def test_qwen3_5_as_published_gives_the_text_models_tokens_and_accepts_drafts(engine):
    run = engine.run(reply)
    (tokens,) = run.tokens
    logits = load("qwen3.5")(torch.tensor([PROMPT + tokens])).logits[0, len(PROMPT) - 1 : -1]
    assert tokens == logits.argmax(dim=1).tolist()
    assert 0 < run.accepted < run.drafted


def miscount_keys(by, patch):
    def attend(*args, kv_lens, table, original=attention._fused_attention, **kwargs):
        wrong = kv_lens if table is None else [max(length + by, 0) for length in kv_lens]
        return original(*args, kv_lens=wrong, table=table, **kwargs)

    patch.setattr(attention, "_fused_attention", attend)


def forget_states(patch):
    patch.setattr(recurrent, "_check_rows", lambda *rows: rows[-1].zero_())


@pytest.mark.parametrize(
    "fault",
    [partial(miscount_keys, -1), partial(miscount_keys, 1), forget_states],
    ids=["a key too few", "a key too many", "a lost state"],
)
def test_a_fault_in_the_caches_changes_tokens(engine, fault):
    assert engine.run(reply, fault).tokens != engine.run(reply).tokens
