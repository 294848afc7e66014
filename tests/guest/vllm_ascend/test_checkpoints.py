"""The tiny checkpoints keep the promises that the other tests here rest on."""

import pytest
import torch
import transformers

from tests.support.vendor_engine import checkpoints, on_vllm_ascend
from tests.support.vendor_engine.checkpoints import ALPHABET, FAMILIES, USUAL, VOCAB

pytestmark = pytest.mark.slow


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
    assert all(len(reply.unfold(0, 8, 1).unique(dim=0)) > 32 for reply in replies)
    assert not replies[0].equal(replies[1])


def test_the_indexers_choice_changes_tokens():
    text = random_tokens(1, 150)
    sparse, dense = (load("glm5", index_topk=k)(text).logits.argmax(dim=2) for k in (48, 2048))
    assert sparse[:, :48].equal(dense[:, :48]) and not sparse.equal(dense)


def test_qwen3_5_as_published_gives_the_text_models_tokens_and_accepts_drafts():
    prompt, folder = random_tokens(20).tolist(), checkpoints.qwen3_5_beside_vision()
    with on_vllm_ascend(folder, checkpoints.spec("qwen3.5"), language_model_only=True) as engine:
        run = engine.generate([{"prompt_token_ids": prompt}], max_tokens=16)
    (reply,) = run.tokens
    expected = load("qwen3.5")(torch.tensor([prompt + reply])).logits[0, 19:-1].argmax(dim=1)
    assert reply == expected.tolist()
    assert 0 < run.accepted < run.drafted
