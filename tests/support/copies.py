"""Drives a guest's predictions and lookups, and reads what came of them."""

from contextlib import nullcontext
from dataclasses import dataclass
from itertools import product

import torch
from scipy.stats import chisquare

from tests.support import chains, checkpoints, inside
from tests.support.engines import Run
from vllm_ascend_spec.speculation.protocol import Source
from vllm_ascend_spec.speculation.scheduler.report import BY_SOURCE


@dataclass
class Outcome:
    run: Run
    report: dict  # what the scheduler has counted

    @property
    def tokens(self):
        return self.run.tokens

    @property
    def tokens_a_step(self):
        """Over all of the requests' decode steps, whether or not they had drafts."""
        return self.report["tokens"] / self.report["steps"]

    def drafted(self, source):
        return self.report[BY_SOURCE[source][0]]

    def accepted(self, source):
        return self.report[BY_SOURCE[source][1]]


def replies(engine, prompts, count, predictions=None, salt=None, blocks=None, **params):
    """Generates `count` tokens for each prompt, greedily by default, and in `blocks` if given."""
    params = {"temperature": 0, "max_tokens": count, "ignore_eos": True} | params
    each = [
        params | {"extra_args": prediction and {"prediction": prediction}}
        for prediction in predictions or [None] * len(prompts)
    ]
    prompts = [{"prompt_token_ids": prompt, "cache_salt": salt} for prompt in prompts]

    def work(llm):
        if blocks:
            return inside.generate_in_few_blocks(llm, blocks, prompts, each)
        return inside.generate(llm, prompts, each)

    return Outcome(*engine.run(inside.count_reports, work))


def edited(reply, stranger):
    """Returns the reply with one token replaced by `stranger`, three dropped and two put in."""
    a, b, c = (len(reply) * quarter // 4 for quarter in (1, 2, 3))
    return [*reply[:a], stranger, *reply[a + 1 : b], *reply[b + 3 : c], *[stranger] * 2, *reply[c:]]


def _write_chain(transitions, folder):
    """A Llama whose layer adds nothing, so that its logits depend on the last token alone."""
    size, states = 128, len(transitions)
    logits = torch.full((size, size), -30.0)  # [last token, next token]
    logits[:, :states] = transitions.log()[torch.arange(size) % states]
    projections = [f"self_attn.{name}_proj" for name in "qkvo"]
    projections += [f"mlp.{name}_proj" for name in ("gate", "up", "down")]
    layer = {name: torch.zeros(size, size) for name in projections}
    layer |= {f"{name}_layernorm": torch.ones(size) for name in ("input", "post_attention")}
    weights = {f"model.layers.0.{name}.weight": weight for name, weight in layer.items()} | {
        "model.embed_tokens.weight": torch.eye(size),
        "model.norm.weight": torch.ones(size) / size**0.5,
        "lm_head.weight": logits.T.contiguous(),
    }
    config = {"model_type": "llama", "architectures": ["LlamaForCausalLM"], "rms_norm_eps": 1e-9}
    config |= dict.fromkeys(("vocab_size", "hidden_size", "intermediate_size"), size)
    config |= dict.fromkeys(("num_hidden_layers", "num_attention_heads", "num_key_value_heads"), 1)
    checkpoints.write(folder, config | {"max_position_embeddings": 1024}, weights)


def chain_target():
    return checkpoints.cached_folder("chain", lambda f: _write_chain(chains.TARGET, f), __file__)


def chain_spec(**own):
    """A drafter that draws its tokens, and prefers what the target avoids."""
    drafter = checkpoints.cached_folder(
        "chain-drafter", lambda folder: _write_chain(chains.DRAFTER, folder), __file__
    )
    spec = {"method": "draft_model", "model": drafter, "draft_sample_method": "probabilistic"}
    return spec | {"num_speculative_tokens": 2, "adaptive_length": False} | own


def keep_the_drafters_logits(llm):
    """Leaves out the rule that makes a copied token's draft logits one-hot."""
    from vllm_ascend_spec.guest import mixer

    mixer.one_hot_draft_logits = lambda *args: nullcontext()


def p_value_with_copied_and_drawn_drafts(engine, count):
    """Tests the first three tokens of `count` sampled replies against the chain's distribution.

    Each reply is predicted. Where its first token is the predicted one, the next two are copied,
    and otherwise the drafter draws them.
    """
    outcome = replies(engine, [[0]] * count, 3, [[0, 0, 0, 0]] * count, temperature=1)
    for source in (Source.METHOD, Source.PREDICTION):
        assert outcome.drafted(source) > count // 4 and outcome.accepted(source) > count // 10
    step = chains.TARGET.double()
    expected = torch.stack(
        [step[0, a] * step[a, b] * step[b, c] for a, b, c in product(range(3), repeat=3)]
    )
    expected *= count / expected.sum()
    seen = torch.bincount(torch.tensor(outcome.tokens) @ torch.tensor([9, 3, 1]), minlength=27)
    # The statistic needs about five replies in a cell, so the rarer outcomes share one.
    cells = torch.arange(1, 28) * (expected >= 5)
    seen, expected = (torch.bincount(cells, counts.double()) for counts in (seen, expected))
    return chisquare(seen[expected > 0], expected[expected > 0]).pvalue
